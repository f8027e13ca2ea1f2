# Topdon TC001 and InfiRay P2 Pro, sent as 256x384 YUYV: 64ths of a kelvin.
/**:
  ros__parameters:
    thermal:
      polarity: white_hot
      celsius_per_count: 0.015625
      celsius_at_zero: -273.15
      crop_bottom_rows: 0
