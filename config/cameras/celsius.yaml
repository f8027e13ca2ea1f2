# Any driver whose values are already Celsius, such as 32FC1 from the Seek SDK or 32SC1 from IRay.
/**:
  ros__parameters:
    thermal:
      polarity: white_hot
      celsius_per_count: 1.0
      celsius_at_zero: 0.0
      crop_bottom_rows: 0
