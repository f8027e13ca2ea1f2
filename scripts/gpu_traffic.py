"""Estimate the GPU memory traffic of one frame, without a GPU.

    python scripts/gpu_traffic.py misfit 1920 1080

Each eager operation counts the bytes of its inputs and outputs. The two compiled steps are compiled for the CPU, and
count the bytes that Inductor reports for their kernels.
"""

import logging
import sys

import numpy as np
import torch
from torch._inductor import config, metrics
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from misfit_ros.fusion.plan import compute_working_size
from misfit_ros.fusion.torch_backend import TorchBackend
from misfit_ros.inference.network_loader import DETECTOR_NETWORKS, load_fusion_network, load_network
from misfit_ros.pipeline import Pipeline
from misfit_ros.recordings.flight import Flight


class MemoryTrafficCounter(TorchDispatchMode):
    """Sums the bytes that torch operations, other than views, read and write while this mode is active."""

    operations = gigabytes = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        outputs = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            tensors = [leaf for leaf in tree_leaves((args, outputs)) if isinstance(leaf, torch.Tensor)]
            self.gigabytes += sum(min(leaf.nbytes, leaf.untyped_storage().nbytes()) for leaf in tensors) / 1e9
            self.operations += 1
        return outputs


@torch.no_grad()
def measure_memory_traffic(model: str, width: int, height: int) -> dict[str, float]:
    """Return labelled memory traffic metrics for fusing with `model` at `width` x `height`, and for detection."""
    flight, network = Flight(visible_size=(width, height), thermal_size=(640, 512)), load_fusion_network(model)
    result = Pipeline.create({"model": model, "device": "cpu"}).process(flight.visible(0), flight.thermal(0), 0)
    frame = result.visible, result.thermal_grey, result.mesh
    with MemoryTrafficCounter() as eager_traffic:
        expected = TorchBackend(network, "cpu").fuse_pair(*frame).image
    with MemoryTrafficCounter() as network_traffic:
        network(*(torch.zeros(1, channels, *compute_working_size((width, height))[::-1]) for channels in (3, 1, 1)))
    detector = load_network("hot_spots", DETECTOR_NETWORKS)
    with MemoryTrafficCounter() as detector_traffic:
        for size in ((512, 640), (192, 224)):
            detector(torch.zeros(1, 1, *size))
    torch._logging.set_logs(inductor_metrics=True)  # Inductor counts bytes only while this log is enabled
    logging.getLogger("torch._inductor").handlers = []
    with config.patch(force_disable_caches=True):
        image = TorchBackend(network, "cpu", compiled=True).fuse_pair(*frame).image
    return {
        "fusion without compiling, GB": eager_traffic.gigabytes,
        "fusion, GB": network_traffic.gigabytes + metrics.num_bytes_accessed / 1e9,
        "of which the network, GB": network_traffic.gigabytes,
        "detection, GB": detector_traffic.gigabytes,
        "largest change by compiling, levels": np.abs(image.astype(int) - expected).max(),
    }


if __name__ == "__main__":
    for name, value in measure_memory_traffic(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])).items():
        sys.stdout.write(f"{name}: {value:.3g}\n")
