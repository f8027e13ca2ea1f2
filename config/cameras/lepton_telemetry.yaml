# As lepton.yaml, with telemetry in the footer: frames are 160x122.
/**:
  ros__parameters:
    thermal:
      polarity: white_hot
      celsius_per_count: 0.01
      celsius_at_zero: -273.15
      crop_bottom_rows: 2
