"""Evaluation of fusion quality, detection accuracy and pipeline latency."""
