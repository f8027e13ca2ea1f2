# Optris thermal_image from optris_drivers2: tenths of a degree, with 1000 at 0 C.
/**:
  ros__parameters:
    thermal:
      polarity: white_hot
      celsius_per_count: 0.1
      celsius_at_zero: -100.0
      crop_bottom_rows: 0
