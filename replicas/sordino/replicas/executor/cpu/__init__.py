"""Kernels for the CPU, compiled by Numba.

Every sum runs in an order that follows from the token's own position and the model's sizes. So a
row's result does not depend on the other rows, on the chunking or on the number of threads.
"""
