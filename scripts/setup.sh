#!/usr/bin/env bash
# Make .venv and fill it. Uses the sourced ROS 2 if there is one, else the ROS wheels. Safe to run again.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
# A sourced ROS 2 decides the Python. Otherwise it is the newest that ONNX Runtime is built for, if that is installed.
newest=python$(cat .python-version)
if [ -z "${PYTHON:-}${ROS_DISTRO:-}" ] && "$newest" -V >/dev/null 2>&1; then python=$newest; fi
has() { "$1" -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$2'))"; }

if [ ! -x .venv/bin/pip ]; then
  # ROS and a vendor's torch live among the system's packages.
  if [ -n "${ROS_DISTRO:-}" ]; then
    "$python" -m venv --system-site-packages .venv
  else
    "$python" -m venv .venv
  fi
fi
touch .venv/COLCON_IGNORE

lists=(core train report terrain tak mavlink dev)
if [ -z "${ROS_DISTRO:-}" ]; then
  if [ "$(uname -m)" != x86_64 ] || grep -q 'include-system-site-packages = true' .venv/pyvenv.cfg; then
    echo "Source ROS 2 first. Its wheels are for x86-64 only, and for a .venv that was made without ROS." >&2
    exit 1
  fi
  lists+=(ros ros-build)
elif [ -d .venv/share/rclpy ]; then
  echo "This .venv holds the ROS wheels, which clash with the sourced $ROS_DISTRO. Run 'make clean' first." >&2
  exit 1
fi

export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_QUIET=1
echo "Installing into .venv; the first time takes a few minutes."
has .venv/bin/python torch || .venv/bin/python -m pip install torch
.venv/bin/python scripts/install_requirements.py "${lists[@]}"
.venv/bin/python -m pip install --no-deps --editable . --config-settings editable_mode=compat

# The wheels name include folders of the machine that built them, and CMake refuses folders that are missing.
if [ -d .venv/share/rclpy ]; then
  sed -i 's|DIRECTORIES "/opt/python.*|DIRECTORIES ""|' .venv/share/*/cmake/*generator_pyExport.cmake
fi
