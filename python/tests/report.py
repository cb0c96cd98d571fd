"""What one run of workload.py tells check.py."""

from dataclasses import dataclass

ALLOCATORS = ("pytorch", "install", "ordered pair", "MemPool")


@dataclass
class Report:
    setting: str
    losses: list[float]
    step_seconds: list[float]
    peak_reserved_bytes: int
    checks: dict[str, bool]
