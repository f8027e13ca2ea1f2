"""Training data, augmentation, targets and losses for the person detector.

Boxes are N x 4 arrays of (centre x, centre y, width, height) in pixels. A sprite is an H x W x 2 float32 image of one
person: alpha, and alpha times the thermal contrast relative to bare skin.
"""
