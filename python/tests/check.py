#!/usr/bin/env python3
"""Compares PyTorch on its own allocator and on streamalloc. Needs a GPU and torchvision."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from report import ALLOCATORS, Report

WARM_UP_STEPS = 10


def run(allocator: str) -> Report:
    """Uses a process of its own, since an allocator can only be chosen before CUDA starts."""
    child = subprocess.run(
        [sys.executable, Path(__file__).with_name("workload.py"), allocator],
        env=os.environ | {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"},
        capture_output=True,
        text=True,
        check=False,
    )
    sys.stderr.write(child.stderr)
    if not child.stdout:
        sys.exit(f"{allocator}: no report; exit status {child.returncode}")
    report = Report(**json.loads(child.stdout.splitlines()[-1]))
    # Frees at interpreter exit come after the report, and can only show here.
    errors = [line for line in child.stderr.splitlines() if line.startswith("streamalloc:")]
    unplanned = [line for line in errors if "out of Gpu memory" not in line]
    report.checks["exits cleanly, with no error recorded"] = child.returncode == 0 and not unplanned
    return report


def main() -> int:
    reports: list[Report] = []
    for allocator in ALLOCATORS:
        report = run(allocator)
        if reports:
            report.checks["losses equal PyTorch's exactly"] = report.losses == reports[0].losses
        else:
            print(report.setting)
        reports.append(report)
        step = statistics.median(report.step_seconds[WARM_UP_STEPS:])
        print(
            f"{allocator}: median step {step * 1e3:.2f} ms, "
            f"peak reserved {report.peak_reserved_bytes:,} bytes, "
            f"loss {report.losses[0]:.6f} to {report.losses[-1]:.6f}"
        )
        for name, passed in report.checks.items():
            print(f"  {'ok    ' if passed else 'FAILED'} {name}", flush=True)
    return 0 if all(all(report.checks.values()) for report in reports) else 1


if __name__ == "__main__":
    sys.exit(main())
