# Lepton drivers that publish an inverted 8-bit picture, such as the African Robotics Unit's.
/**:
  ros__parameters:
    thermal:
      polarity: black_hot
      celsius_per_count: 0.0
      crop_bottom_rows: 0
