# A radiometric FLIR Lepton (2.5, 3.5) sending Y16 in hundredths of a kelvin, as on a PureThermal board.
# In its tenth-of-a-kelvin mode, celsius_per_count is 0.1.
/**:
  ros__parameters:
    thermal:
      polarity: white_hot
      celsius_per_count: 0.01
      celsius_at_zero: -273.15
      crop_bottom_rows: 0
