# After `make setup`, source this in bash or zsh for a shell with misfit, rclpy and misfit_ros.msg.
misfit_root=$(cd "$(dirname "${BASH_SOURCE:-$0}")/.." && pwd)
. "$misfit_root/.venv/bin/activate"
if [ -d "$VIRTUAL_ENV/share/rclpy" ]; then  # the ROS wheels
  export AMENT_PREFIX_PATH="$VIRTUAL_ENV${AMENT_PREFIX_PATH:+:$AMENT_PREFIX_PATH}"
  export CMAKE_PREFIX_PATH="$VIRTUAL_ENV${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}"
fi
if [ -f "$misfit_root/.build/install/local_setup.sh" ]; then
  COLCON_CURRENT_PREFIX="$misfit_root/.build/install" . "$misfit_root/.build/install/local_setup.sh"
fi
# The checkout comes before the built copy, which is wanted only for its messages.
export PYTHONPATH="$misfit_root${PYTHONPATH:+:$PYTHONPATH}"
unset misfit_root
