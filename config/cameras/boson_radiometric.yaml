# A radiometric FLIR Boson sending hundredths of a kelvin, in high gain. Low gain has another scale.
/**:
  ros__parameters:
    thermal:
      polarity: white_hot
      celsius_per_count: 0.01
      celsius_at_zero: -273.15
      crop_bottom_rows: 0
