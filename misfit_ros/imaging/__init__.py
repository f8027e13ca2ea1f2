"""Image decoding, validation, tone mapping, resizing, warping and frame-to-frame motion estimation."""
