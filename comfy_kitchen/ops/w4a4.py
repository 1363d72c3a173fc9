"""ConvRot W4A4."""

__all__: list[str] = []
