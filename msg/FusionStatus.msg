# The inputs and alignment of one fusion/image, with the same header.
std_msgs/Header header

# The unmodified stamps from the camera drivers; zero for a lost camera.
builtin_interfaces/Time visible_stamp
builtin_interfaces/Time thermal_stamp
# Thermal time minus visible time, once any offset between the two clocks is removed.
float64 skew_s

# fused, visible_only or thermal_only
string mode
# live, lost, frozen or blank
string visible_state
string thermal_state

# Until the first lock, thermal is stretched over visible.
bool alignment_locked
string alignment_state
# From 0 to 1.
float32 alignment_confidence
# Row-major, from visible pixels to thermal pixels, without the local correction.
float64[9] homography

# The time from receiving the later of the two images to publishing the result.
float64 latency_s
