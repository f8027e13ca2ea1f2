"""Weights files, ONNX export, device selection, and the ONNX Runtime and CUDA runners with CPU fallback."""
