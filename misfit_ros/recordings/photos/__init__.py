"""Still image files: decoding, EXIF and XMP metadata, and the `Recording` implementation for photos."""
