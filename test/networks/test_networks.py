"""Tests of the attention layers, the gate and the LUT-Fuse interpolation, with random weights."""

import itertools

import pytest
import torch
from torch.nn import functional

from misfit_ros.networks.detectors import FpnDetector
from misfit_ros.networks.heat_gate import NeighbourhoodAttention
from misfit_ros.networks.layers import Attention
from misfit_ros.networks.legacy import LegacyMMNet
from misfit_ros.networks.lut_fuse import LutFuse
from misfit_ros.networks.misfit_v import Branch, Generator, MisfitV
from misfit_ros.networks.mobilenet import MobileNetDetector


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def create_generator(attention=True, gates_features=True):
    return Generator([Branch(channels, 8, attention, gates_features) for channels in (3, 1)], 3, 8, depth=3)


def test_attention_matches_scaled_dot_product_attention():
    attention, query_features, context_features = Attention(8), torch.randn(2, 8, 3, 4), torch.randn(2, 8, 5, 2)
    parts = attention.query(query_features), attention.key(context_features), attention.value(context_features)
    expected = functional.scaled_dot_product_attention(*(part.flatten(2).transpose(1, 2) for part in parts))
    assert torch.allclose(
        attention(query_features, context_features)[0].flatten(2).transpose(1, 2), expected, atol=1e-5
    )


@pytest.mark.parametrize("attention", [True, False])
def test_generator_visible_map_depends_on_thermal_only_with_attention(attention):
    generator, visible = create_generator(attention), torch.randn(1, 3, 32, 32)
    first, second = (generator(visible, 3 * torch.randn(1, 1, 32, 32))[1][:, 0] for _ in range(2))
    assert torch.equal(first, second) != attention


def test_generator_returns_the_attention_maps_that_weight_its_features():
    generator, images = (
        create_generator(),
        (torch.randn(1, 3, 32, 32), torch.randn(1, 1, 32, 32)),
    )
    captured_inputs = []
    generator.thermal.up.register_forward_pre_hook(lambda module, inputs: captured_inputs.append(inputs[0]))
    maps = generator(*images)[1]
    assert torch.equal(captured_inputs[0], maps[:, 1:] * generator.thermal.down(images[1]))


@pytest.mark.parametrize("gates_features", [True, False])
def test_new_generator_gives_its_unet_each_image_times_its_attention_map(gates_features):
    generator, images = create_generator(True, gates_features), (torch.randn(1, 3, 32, 32), torch.randn(1, 1, 32, 32))
    captured_inputs = []
    generator.encoder.register_forward_pre_hook(lambda module, inputs: captured_inputs.append(inputs[0]))
    maps = functional.interpolate(generator(*images)[1], 32, mode="nearest" if gates_features else "bilinear")
    assert torch.allclose(captured_inputs[0], torch.cat([maps[:, :1] * images[0], maps[:, 1:] * images[1]], dim=1))


def test_neighbourhood_attention_is_softmax_over_nine_neighbours_and_a_null_key():
    attention, queries, context = NeighbourhoodAttention(4, 2, 3), torch.randn(1, 4, 3, 3), torch.randn(1, 4, 3, 3)
    logits = attention.scale * attention.query(queries)[0, :, 1, 1] @ attention.key(context)[0].flatten(1)
    weights = torch.softmax(functional.pad(logits + attention.place, (0, 1)), 0)[:9]
    expected = attention.value(context)[0].flatten(1) @ weights
    assert torch.allclose(attention(queries, context)[0, :, 1, 1], expected, atol=1e-6)


@pytest.mark.parametrize("attention", [True, False])
@pytest.mark.parametrize("changed_index", [0, 1, 2], ids=["visible", "thermal", "silhouettes"])
def test_body_weight_depends_on_both_cameras_and_the_detector(attention, changed_index):
    network, images = MisfitV(8, attention).eval(), [torch.rand(1, channels, 64, 64) for channels in (3, 1, 1)]
    first = network(*images)[0][:, 5]
    images[changed_index] = torch.rand_like(images[changed_index])
    assert (network(*images)[0][:, 5] - first).abs().max() > 1e-3


def test_lut_clamps_negative_detail_to_first_slice():
    network, level = LutFuse(), torch.full((1, 1, 1, 1), 0.5)
    network.table.data.uniform_()
    flat, below = (
        network.mix_luma(level, level, torch.tensor([detail, 0.5, 0]).view(1, 3, 1, 1)) for detail in (0, -1e-7)
    )
    assert flat == below


def test_legacy_mmnet_maps_uniform_attention_to_one_half():
    network = LegacyMMNet(width=8)
    for attention in (network.visible_cross, network.thermal_cross):
        attention.key.weight.data.zero_()
    assert torch.allclose(network(torch.rand(1, 3, 64, 48), torch.rand(1, 1, 64, 48))[1], torch.tensor(0.5))


def test_lut_interpolation_is_quadrilinear_including_axis_endpoints():
    network = LutFuse()
    network.table.data.uniform_()
    points = torch.cat([torch.rand(30, 4), torch.tensor(list(itertools.product((0.0, 1.0), repeat=4)))])
    image = points.T[None, :, :, None]
    inputs = image[:, 2:3], image[:, 3:], torch.cat([image[:, :2], 0 * image[:, :1]], dim=1)
    actual = (network.mix_luma(*inputs) - LutFuse().mix_luma(*inputs)).flatten()
    linear_weights = [
        (1 - (points[:, axis, None] * (node_count - 1) - torch.arange(node_count)).abs()).relu()
        for axis, node_count in enumerate(network.table.shape)
    ]
    assert torch.allclose(actual, torch.einsum("abcd,na,nb,nc,nd->n", network.table, *linear_weights), atol=1e-4)


def test_mobilenet_detector_starts_as_background_in_the_common_output_format():
    grey = torch.rand(2, 1, 64, 96)
    predictions = MobileNetDetector()(grey)
    assert predictions.shape == FpnDetector(4)(grey).shape == (2, 6, 16, 24)
    assert predictions[:, 0].sigmoid().max() < 0.02
    assert predictions[:, 1:].abs().max() < 1
