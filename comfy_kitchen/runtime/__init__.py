"""Variant selection, backends, and the declaration and dispatch of ops."""
