"""INT8 and 16-bit linear layers."""

__all__: list[str] = []
