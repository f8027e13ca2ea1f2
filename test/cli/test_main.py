import subprocess
import sys

from misfit_ros.cli.main import COMMAND_NAMES


def test_help_lists_every_command_without_importing_heavy_libraries():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "misfit_ros", "--help"], capture_output=True, text=True
    )
    assert all(f"\n  {name} " in process.stdout for name in COMMAND_NAMES), process.stderr[-500:]
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "click" in imported_modules and not imported_modules & {"numpy", "cv2", "torch", "numba", "rclpy", "rosbags"}
