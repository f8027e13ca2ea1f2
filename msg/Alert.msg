# Reports a new track, or retracts that report. The header is that of the frame in which this was decided.
std_msgs/Header header
HotSpot hot_spot
# The target's position as an MGRS reference; empty if unknown.
string mgrs
# A JPEG crop of at most 12 kB: the visible image, if it covers the target, and the thermal image.
# Empty in a retraction, if encoding failed, and if a crop update follows.
sensor_msgs/CompressedImage crop
# If true, the track hot_spot.track_id is on-screen text or a crosshair, and its alert is withdrawn. hot_spot and mgrs
# repeat that alert's values. If the track is reported again later, it gets a new alert.
bool retracted
# If true, this repeats an alert that was published without its crop, because the link is slow, and adds the crop.
bool crop_update
