"""Benchmarks. Each module has `run(quick)`, which measures us and a baseline on the same work."""

from dataclasses import dataclass, field
from typing import Any


class Unavailable(RuntimeError):
    """A program or privilege that the benchmark needs is missing. The message says which."""


@dataclass(frozen=True, slots=True)
class Result:
    unit: str
    ours: float
    baseline: float
    baseline_name: str
    higher_is_better: bool
    details: dict[str, Any] = field(default_factory=dict)
    """Further figures of the same run, as JSON values."""

    @property
    def advantage(self) -> float | None:
        """Above 1 where we are better; None if the divisor measured as zero."""
        better, worse = (self.ours, self.baseline)[:: 1 if self.higher_is_better else -1]
        return better / worse if worse else None
