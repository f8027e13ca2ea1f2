# The Seek SDK's fixed-point thermography as mono16: 64ths of a degree, from -40 C.
/**:
  ros__parameters:
    thermal:
      polarity: white_hot
      celsius_per_count: 0.015625
      celsius_at_zero: -40.0
      crop_bottom_rows: 0
