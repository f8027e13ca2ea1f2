"""The torch definitions of the networks. Only training, export and CUDA inference import them.

The `constants` module is the exception: it does not import torch, and the CPU path uses it too.
"""
