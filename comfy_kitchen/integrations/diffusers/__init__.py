"""Quantized models and attention for diffusers. Importing this package does not import diffusers."""
