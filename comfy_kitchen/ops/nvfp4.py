"""NVFP4."""

__all__: list[str] = []
