# Seek drivers that stretch each frame over 0 to 65535, such as seek_thermal_ros2. These are not temperatures.
/**:
  ros__parameters:
    thermal:
      polarity: white_hot
      celsius_per_count: 0.0
      crop_bottom_rows: 0
