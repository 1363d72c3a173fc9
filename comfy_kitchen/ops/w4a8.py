"""W4A8, at 3 to 6 bits per weight."""

__all__: list[str] = []
