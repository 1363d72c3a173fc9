"""Moving bytes."""

__all__: list[str] = []
