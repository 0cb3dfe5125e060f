"""The default thread budget."""

import math
import os
from pathlib import Path


def usable_cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The physical cores within this process's affinity, capped by its container's CPU quota."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    # Two hardware threads of one core share its FMA units, so the second adds contention and no speed.
    cores = {
        _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or cpu
        for cpu in os.sched_getaffinity(0)
    }
    version_1 = f"{_read(cgroup / 'cpu/cpu.cfs_quota_us')} {_read(cgroup / 'cpu/cpu.cfs_period_us')}"
    match (_read(cgroup / "cpu.max") or version_1).split():
        case [quota, period] if quota.isdigit() and period.isdigit():
            return max(1, min(len(cores), math.ceil(int(quota) / int(period))))
    return len(cores)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
