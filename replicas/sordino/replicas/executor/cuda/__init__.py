"""Kernels for NVIDIA GPUs, compiled by Triton. None of this has run on a GPU.

Every sum runs in an order that follows from a token's position and the model's sizes, so that a
row's result should not depend on the other rows or on the chunking. The check at start-up decides.
replicas/CUDA.md explains each part.
"""
