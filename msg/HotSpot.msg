# A detected person. Coordinates are in visible pixels, and lie outside the image where only thermal has coverage.

# Constant while the target is tracked from frame to frame.
uint32 track_id
float32 x
float32 y
float32 left
float32 top
float32 right
float32 bottom
# The detector's confidence, from 0 to 1.
float32 score
# NaN unless the thermal camera's units are declared.
float32 temperature_c

# Shared by all tracks at the same ground position.
uint32 target_id
# The target's WGS 84 position and its 95% error radius. All are NaN if the position is unknown.
float64 latitude_deg
float64 longitude_deg
float32 error_m
# The main source of the range: rangefinder, terrain, triangulation or level ground.
string position_from
# The time at which the position or the bearing held, on the header's clock. Zero if there is neither.
builtin_interfaces/Time position_stamp
# Speed, and direction of travel clockwise from true north. Both are NaN unless movement is measured.
float32 speed_m_s
float32 course_deg
# Length of the box's longer side. NaN unless the range is measured.
float32 size_m

# Where the range cannot be bounded, a bearing replaces the position: its direction clockwise from true north, its 95%
# half-angle, and the aircraft's position from which it holds. Otherwise all are NaN.
float32 bearing_deg
float32 bearing_error_deg
float64 bearing_from_latitude_deg
float64 bearing_from_longitude_deg

# The cameras that detect it: both, thermal or visible.
string sensor
