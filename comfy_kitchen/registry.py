"""The import path that clients use for the backend registry."""

from comfy_kitchen.runtime.registry import BackendRegistry, registry

__all__ = ["BackendRegistry", "registry"]
