"""AWQ W4A16."""

__all__: list[str] = []
