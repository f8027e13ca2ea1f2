# FLIR Boson in RAW16 or mono8 mode. Its counts are not temperatures.
# The ROS drivers remove telemetry. If frames are 640x514 or 320x258, crop 2 rows at the edge that shows junk.
/**:
  ros__parameters:
    thermal:
      polarity: white_hot
      celsius_per_count: 0.0
      crop_bottom_rows: 0
