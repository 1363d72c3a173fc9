"""MXFP8."""

__all__: list[str] = []
