"""Triton functions that several families of kernels call."""
