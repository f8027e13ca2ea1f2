"""Video files: decoding, encoding, split-screen detection, synchronisation and the `Recording` implementation."""
