"""INT8 weights under the ConvRot rotation."""

__all__: list[str] = []
