"""Install the named lists from requirements/ for this interpreter, keeping the torch, numpy and OpenCV it has.

    python scripts/install_requirements.py core train report

Plain pip would put its own OpenCV over the system's, which it cannot see, and might upgrade numpy or a vendor's
torch to suit some other library. Where there is an NVIDIA GPU, the cuda list (torch) is added.
"""

import shutil
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path

REQUIREMENTS_DIRECTORY = Path(__file__).resolve().parents[1] / "requirements"
MODULES_BY_PACKAGE_PREFIX = {"opencv": "cv2", "onnxruntime": "onnxruntime"}
"""Packages that may be installed under another distribution name, and the module that shows their presence."""


def has_gpu() -> bool:
    """Return whether `nvidia-smi` lists a GPU that PyPI's torch can use.

    Returns False on a Jetson, which needs NVIDIA's own build of torch to be installed first.
    """
    is_gpu_listed = (
        shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
    )
    return bool(is_gpu_listed) and not Path("/etc/nv_tegra_release").exists()


def build_pip_arguments(names: list[str]) -> list[list[str]]:
    """Return the arguments of each `pip install` call for the requirement lists `names`.

    Installed numpy and torch versions are pinned, and an installed OpenCV or ONNX Runtime is skipped.
    """
    lines = [line for name in names for line in (REQUIREMENTS_DIRECTORY / f"{name}.txt").read_text().splitlines()]
    installed_prefixes = tuple(name for name, module in MODULES_BY_PACKAGE_PREFIX.items() if util.find_spec(module))
    requirements = [
        text for line in lines if (text := line.partition("#")[0].strip()) and not text.startswith(installed_prefixes)
    ]
    pins = [f"{name}=={metadata.version(name)}" for name in ("numpy", "torch") if util.find_spec(name)]
    if util.find_spec("coverage"):  # the version that colcon installs on Ubuntu 24.04 breaks numba's import
        requirements.append("coverage>=7.6.1")
    # ONNX Runtime declares numpy>=1.21.6, but works with Ubuntu 22.04's 1.21.5 and imports no other dependency.
    without_dependencies = [text for text in requirements if text.startswith("onnxruntime")]
    with_dependencies = [text for text in requirements if text not in without_dependencies] + pins
    return [with_dependencies, ["--no-deps", *without_dependencies]] if without_dependencies else [with_dependencies]


if __name__ == "__main__":
    for arguments in build_pip_arguments(sys.argv[1:] + ["cuda"] * has_gpu()):
        if status := subprocess.call([sys.executable, "-m", "pip", "install", *arguments]):
            sys.exit(status)
