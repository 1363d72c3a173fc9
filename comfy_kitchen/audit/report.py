"""The result of an audit."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Finding:
    rule: str
    file: str
    problem: str


@dataclass(frozen=True)
class Module:
    file: str
    variant: str
    needed: list[str]
    rpath: list[str]
    architectures: list[str]


@dataclass
class Report:
    path: str
    size: int
    modules: list[Module] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.findings

    def as_json(self) -> dict[str, Any]:
        return {"passed": self.passed, **asdict(self)}

    def __str__(self) -> str:
        lines = [f"{self.path} ({self.size / 1e6:.1f} MB): {'passed' if self.passed else 'FAILED'}"]
        for module in self.modules:
            lines += [
                f"  {module.file} ({module.variant})",
                f"    needs     {' '.join(module.needed) or 'nothing'}",
                f"    rpath     {':'.join(module.rpath) or 'none'}",
                f"    GPU code  {' '.join(module.architectures) or 'none'}",
            ]
        lines += [f"  not checked: {what}" for what in self.not_checked]
        lines += [f"  [{finding.rule}] {finding.file} {finding.problem}" for finding in self.findings]
        return "\n".join(lines)
