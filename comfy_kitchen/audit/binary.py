"""What the audit knows about a native library, whatever its file format."""

from dataclasses import dataclass, field


class UnreadableError(ValueError):
    """The file is missing, damaged, or not something that can be audited."""


@dataclass(frozen=True)
class Binary:
    system: str
    machine: str
    needed: list[str]
    exports: list[str]
    gpu_code: set[str]
    has_static_cudart: bool
    rpath: list[str] = field(default_factory=list)
    symbol_versions: list[str] = field(default_factory=list)


def contains_cudart(data: bytes) -> bool:
    """Recognises the runtime by one of its error messages, which outlive stripping."""
    return b"CUDA driver version is insufficient for CUDA runtime version" in data
