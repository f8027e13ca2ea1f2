# Every setting at its default. Keep what you change in a copy, and pass that as params_file or --config.
/**:
  ros__parameters:
    # The shipped fusion model to use. Takes one of misfit, lut, mmnet.
    model: "misfit"

    # Path of a fusion weights file that overrides model. The file specifies its architecture.
    weights: ""

    # The inference device. auto uses CUDA after it passes a parity check against the CPU. Takes one of auto, cpu,
    # cuda.
    device: "auto"

    # Maximum number of CPU threads; 0 uses one per core, up to 4. Takes an integer from 0 to 256.
    threads: 0

    # How strongly people are brightened and highlights dimmed. At 0, people in plain view keep their true pixels.
    # Takes a number from 0 to 1.
    person_emphasis: 1.0

    # Tint heat orange where the visible image is too bright for it to show otherwise.
    warm_tint: true

    # Whether high values are hot or cold. auto estimates it for 8-bit images, and assumes white-hot otherwise.
    # Takes one of auto, white_hot, black_hot.
    thermal.polarity: "auto"

    # Temperature scale: Celsius is value x this + celsius_at_zero. 0 disables temperatures. Takes a number from 0
    # to 100.
    thermal.celsius_per_count: 0.0

    # The temperature in Celsius of a pixel value of 0.
    thermal.celsius_at_zero: 0.0

    # Telemetry rows to remove from the top. Takes an integer from 0 to 4096.
    thermal.crop_top_rows: 0

    # Telemetry rows to remove from the bottom. Takes an integer from 0 to 4096.
    thermal.crop_bottom_rows: 0

    # Tone mapping above 8 bits: auto adapts to the scene, hold keeps the current mapping, fixed runs from range_min
    # to range_max. Takes one of auto, hold, fixed.
    thermal.range: "auto"

    # Lower limit of the fixed range: Celsius if units are declared, else counts.
    thermal.range_min: 0.0

    # Upper limit of the fixed range, in the units of range_min.
    thermal.range_max: 40.0

    # The pairing policy. nearest gives an output for each frame of the slower camera, latest for each visible
    # frame. message_filters makes the node use the standard ROS synchroniser. Takes one of nearest, latest,
    # message_filters.
    sync.policy: "nearest"

    # The time source. auto uses stamps and corrects clock offsets; stamps never corrects; arrival ignores stamps.
    # Takes one of auto, stamps, arrival.
    sync.clock: "auto"

    # Known clock offset: thermal stamp minus visible stamp for the same instant.
    sync.offset_s: 0.0

    # With clock auto, estimate the remaining clock offset from the motion in both cameras.
    sync.offset_from_motion: true

    # Maximum time between the frames of a pair. Very slow cameras are allowed 0.6 of a frame period. Takes a number
    # from 0 to 10.
    sync.max_skew_s: 0.1

    # Maximum time to wait for an expected frame that would be a closer match. Takes a number from 0 to 60.
    sync.max_wait_s: 0.15

    # With policy latest, the maximum time for which a thermal frame is reused. Takes a number from 0 to 10.
    sync.max_reuse_s: 0.25

    # Timeout after which a camera is lost and the other continues alone; at least 2.5 frame periods. Takes a number
    # from 0.05 to 3600.
    sync.lost_after_s: 0.35

    # Maximum number of unpaired frames queued for each camera. Takes an integer from 2 to 1000.
    sync.queue_size: 80

    # auto estimates and tracks the warp; fixed uses the calibration file; off stretches thermal over visible. Takes
    # one of auto, fixed, off.
    alignment.mode: "auto"

    # Path of the calibration file to load at start-up and to save to.
    alignment.calibration: ""

    # Clockwise rotation that gives the thermal image the visible image's orientation. Takes one of 0, 90, 180, 270.
    alignment.rotate_deg: 0

    # Whether the thermal image must be flipped horizontally, before any rotation.
    alignment.mirror: false

    # Detection sensitivity. Higher values give more detections and more false alarms. Takes a number from 0 to 1.
    hot_spots.sensitivity: 0.5

    # The thermal detector. auto is large on a GPU and for a recording with still photos, and otherwise small. Takes
    # one of auto, small, large.
    hot_spots.model: "auto"

    # Detector weights from `misfit train --recipe hot_spots`, or hot_spots_narrow, replacing `hot_spots.model`.
    hot_spots.weights: ""

    # Search the visible image for clothing, by colours that are rare in the scene.
    hot_spots.visible_search: true

    # Colours that the subject wears, such as `red, orange`. The visible search favours them.
    hot_spots.colours: ""

    # Path of a GeoTIFF elevation model. It needs the `terrain` extra.
    ground.terrain: ""

    # Elevation of the take-off point in the datum of ground.terrain; 0 is unknown. Takes a number from -500 to
    # 9000.
    ground.takeoff_elevation_m: 0.0

    # How far unmeasured ground may lie above or below take-off, at the least. Takes a number from 0 to 5000.
    ground.relief_m: 25.0

    # Horizontal field of view of the thermal camera, if no file or topic gives it; 0 is unknown. Takes a number
    # from 0 to 170.
    ground.thermal_fov_deg: 0.0

    # Horizontal field of view of the visible camera. One camera's field of view is enough. Takes a number from 0 to
    # 170.
    ground.visible_fov_deg: 0.0

    # The east-north-up tf frame of the camera's pose.
    ground.world_frame: "map"

    # Downward tilt of a fixed camera from the x axis of the airframe or of `camera/pose`. Takes a number from -90
    # to 180.
    ground.camera_tilt_deg: 0.0

    # The autopilot whose topics are read. auto recognises it in a bag; the node then reads only its own topics.
    # Takes one of auto, px4, ardupilot, mavros, psdk.
    autopilot.name: "auto"

    # Namespace of the autopilot's topics, such as /px4_1. It is needed only if there are several aircraft.
    autopilot.namespace: ""

    # The image shown in the operator's view. Takes one of fused, visible, white_hot, black_hot, iron, side_by_side,
    # attention, alignment.
    view.mode: "fused"

    # Draw a ring around each hot spot.
    view.rings: true

    # With rings, draw a magenta ring around each candidate, more strongly for a higher score.
    view.glow: true

    # Outline the part of the image that the thermal camera covers.
    view.outline: true

    # Colour the pixels above isotherm_level or isotherm_celsius. Takes one of off, level, celsius.
    view.isotherm: "off"

    # Isotherm threshold, as a fraction of the thermal image's range. Takes a number from 0 to 1.
    view.isotherm_level: 0.85

    # Isotherm threshold in Celsius. It needs thermal.celsius_per_count. Takes a number from -100 to 2000.
    view.isotherm_celsius: 25.0

    # Maximum width and height of an image on the radio link. Takes an integer from 160 to 4096.
    view.jpeg_max_side_px: 800

    # Maximum size in kilobytes of a JPEG or H.264 frame on the radio link. Takes an integer from 4 to 4000.
    view.jpeg_max_kb: 50

    # Maximum frame rate on the radio link. Takes a number from 0.1 to 120.
    view.jpeg_max_hz: 5.0

    # The on-board JSON Lines log, or a directory for it. Empty uses ROS's log directory, and off disables it.
    alerts.log_file: ""

    # Where to send targets as Cursor on Target: a udp://, tcp:// or tls:// URL with a port. Empty disables it.
    alerts.cot_url: ""

    # Where to send targets as MAVLink status text: a udp://, tcp:// or serial:// URL. Empty disables it.
    alerts.mavlink_url: ""

    # QoS reliability of the visible subscription; auto matches the publisher. Takes one of auto, reliable,
    # best_effort.
    topics.visible_qos: "auto"

    # QoS reliability of the thermal subscription; auto matches the publisher. Takes one of auto, reliable,
    # best_effort.
    topics.thermal_qos: "auto"

    # Queueing delay after which the node fuses only the newest pair. Thermal frames are skipped, evenly, only if
    # the backlog does not drain. Takes a number from 0 to 60.
    topics.max_backlog_s: 0.05
