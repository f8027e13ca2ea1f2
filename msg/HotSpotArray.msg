# The hot spots of one fusion/image, with its header, or of a thermal frame without an output image.
# Sorted by sensor (both, thermal, visible), and then by descending score.
std_msgs/Header header
HotSpot[] hot_spots

# If false, no thermal frame was searched, so an empty list does not mean that nobody is there.
bool searched
# If false, the cameras are not aligned, so coordinates in visible pixels are unreliable.
bool aligned

# The number of thermal frames since the node was activated, and how many of them were not searched.
uint64 thermal_frames
uint64 frames_not_searched
# The reason for the latest skipped frame; empty if that was more than 5 s ago.
string not_searched_reason

# Whether the ground in the visible image was searched for clothing colours.
bool visible_searched
