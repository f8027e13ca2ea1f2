# Gazebo's thermal camera as mono16, at its default resolution of 0.01 K.
/**:
  ros__parameters:
    thermal:
      polarity: white_hot
      celsius_per_count: 0.01
      celsius_at_zero: -273.15
      crop_bottom_rows: 0
