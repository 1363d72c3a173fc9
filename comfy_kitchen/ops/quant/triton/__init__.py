"""Triton kernels for the quantized formats. Only the modules beside this one import Triton."""
