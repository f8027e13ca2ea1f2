import re
import runpy
from pathlib import Path

import numpy as np
import pytest

from misfit_ros.errors import SettingsError
from misfit_ros.settings import Settings
from misfit_ros.settings.files import load_settings, parse_assignment

ROOT = Path(__file__).parents[2]
EXPECTED_SETTINGS = Settings().apply_changes(
    {"model": "lut", "alignment.mode": "off", "sync.max_skew_s": 0.02, "threads": 10}
)
DOTTED_YAML = "model: lut\nalignment.mode: off\nsync.max_skew_s: 2e-2\nthreads: 010\n"
NESTED_YAML = "# 20 °C\nmodel: 'lut'\nthreads: 10.0\nalignment:\n  mode: off\nsync: {max_skew_s: .02}\n"


def format_node_section(node, text):
    return f"{node}:\n  ros__parameters:\n" + "".join(f"    {line}\n" for line in text.splitlines())


def load_from_content(tmp_path, content):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_settings([path])


@pytest.mark.parametrize(
    "content",
    [
        DOTTED_YAML,
        NESTED_YAML,
        NESTED_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        NESTED_YAML.replace("\n", "\r\n").encode("utf-16"),
        DOTTED_YAML.replace("\n", "\t \n").replace(": ", ":\t"),
        DOTTED_YAML.replace("lut", "LUT").replace("off", "Off") + "view:\n",
        format_node_section("/**", NESTED_YAML),
        format_node_section("/drone/renamed", DOTTED_YAML + "use_sim_time: true\nqos_overrides:\n  /clock: {depth: 1}"),
        format_node_section("misfit_fusion", DOTTED_YAML)
        + format_node_section("/**", "model: mmnet")
        + format_node_section("usb_cam", "brightness: 3"),
        "drone:\n  misfit_fusion:\n    ros__parameters: {" + DOTTED_YAML.strip().replace("\n", ", ") + "}",
    ],
)
def test_load_settings_accepts_all_file_layouts_and_encodings(tmp_path, content):
    assert load_from_content(tmp_path, content) == EXPECTED_SETTINGS


@pytest.mark.parametrize("content", ["", "# nothing\n", "---\n", "/**:\n  ros__parameters:\n"])
def test_load_settings_returns_defaults_for_empty_file(tmp_path, content):
    assert load_from_content(tmp_path, content) == Settings()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model: lut\nmodel: mmnet", "model appears twice"),
        ("sync.policy: latest\nsync:\n  policy: nearest", "sets sync.policy twice"),
        ("model:lut", "a space after each colon"),
        ("sync:\n\tpolicy: latest", "line 2"),
        ("# 20 °C\nmodel: lut".encode("cp1252"), "save it as UTF-8"),
        ("sync.max_skew_s: 0,02", "sync.max_skew_s takes a number from 0 to 10, not '0,02'"),
        ("sync.polcy: latest", "did you mean 'sync.policy'"),
        ("polarity: black_hot", "did you mean 'thermal.polarity'"),
        ("model: [lut]", "model takes one of misfit, lut, mmnet"),
        (
            format_node_section("left", "model: lut") + format_node_section("right", "model: mmnet"),
            "must be named misfit_fusion",
        ),
        ("#" * 1_000_001, "over 1 MB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_load_settings_error_describes_invalid_file(tmp_path, content, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        load_from_content(tmp_path, content)


def test_load_settings_error_names_missing_file(tmp_path):
    with pytest.raises(SettingsError, match=r"cannot read .*absent\.yaml"):
        load_settings([tmp_path / "absent.yaml"])


def test_parse_assignment_preserves_string_values():
    texts = ["weights=C:\\runs\\a=b #1.safetensors", "warm_tint:=off", " threads = 2", "alignment.calibration=007"]
    settings = Settings().apply_changes(dict(map(parse_assignment, texts)))
    assert (settings.weights, settings.warm_tint, settings.threads) == ("C:\\runs\\a=b #1.safetensors", False, 2)
    assert settings.alignment.calibration == "007"
    with pytest.raises(SettingsError, match="NAME=VALUE"):
        parse_assignment("model")


def test_apply_changes_converts_compatible_types():
    settings = Settings().apply_changes({"weights": Path("w"), "threads": np.int64(2), "sync": {"max_skew_s": 1}})
    assert (settings.weights, settings.threads, settings.sync.max_skew_s) == ("w", 2, 1.0)
    assert (type(settings.threads), type(settings.sync.max_skew_s)) == (int, float)


@pytest.mark.parametrize(
    "change", [{"threads": 1.5}, {"threads": True}, {"threads": -1}, {"sync.offset_s": "nan"}, {"warm_tint": None}]
)
def test_apply_changes_rejects_invalid_values(change):
    with pytest.raises(SettingsError, match=f"{next(iter(change))} takes"):
        Settings().apply_changes(change)


def test_apply_changes_validates_dependent_settings_together():
    fixed = Settings().apply_changes({"thermal.range": "fixed", "thermal.range_min": 7000, "thermal.range_max": 8000})
    with pytest.raises(SettingsError, match="must be below"):
        fixed.apply_changes({"thermal.range_min": 9000})


def test_generated_reference_files_are_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["generate_reference_files"]().items():
        assert path.read_text(encoding="utf-8") == text, "run scripts/write_reference.py"
    assert load_settings([ROOT / "config/fusion.yaml"]) == Settings()
