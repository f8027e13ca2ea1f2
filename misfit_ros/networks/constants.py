"""Constants that the torch networks share with the CPU path, which must not import torch."""

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
"""The BT.601 weights of red, green and blue."""
THERMAL_ONLY_GAIN = 1.15
"""Gain on thermal-only contrast, which compensates for the margin between the gate's threshold and the background."""
TINT_RGB = (1.13, -0.42, -0.815)
"""The RGB direction of the tint on warm objects: orange with zero luma, so that it does not reduce detail."""
TINT_SLOPE, MAX_TINT = 0.8, 80 / 255
"""The tint strength per unit of thermal contrast for networks without a gate, and the maximum tint strength."""
TINT_BOOST_LUMA = 1.1
"""In version 2 weights, thermal-only contrast that would raise luma above this value increases the tint instead."""
CUE_EDGE_STEEPNESS = 8.0
"""Silhouettes and the tint fade only in the outer 1/8 of the feathered edge of thermal coverage."""
HIGHLIGHT_KNEE = 80 / 255
"""The visible luma above which highlights are compressed, to leave headroom for people."""
HUE_RESERVE = 0.5
"""The fraction of a pixel's chroma that must remain below white when it is brightened, so that its hue shows."""
DETAIL_NODE_COUNT, SCENE_NODE_COUNT = 4, 9
"""The number of nodes on the detail and scene axes of the LUT-Fuse table."""
PAPER_IMAGE_SIZE, PAPER_UNET_DEPTH = (512, 256), 8
"""The image size in the MISFIT-V paper, and the number of downsampling levels in its U-Net."""

DETECTOR_STRIDE_PX = 4
"""The spacing of a detector's output cells, in input pixels."""
DETECTOR_SIZE_MULTIPLE_PX = 32
ANCHOR_SIZE_PX = 12.0
"""The reference box size. A detector predicts log(width / ANCHOR_SIZE_PX), and likewise for height."""
CLOTHING_PATCH_PX = 32
"""The side of the clothing classifier's input."""
MAX_SHAPE_EVIDENCE = 4.0
"""The limit on the magnitude of its output, so that an unfamiliar shape cannot hide a jacket of a very rare colour."""
