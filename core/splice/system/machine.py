"""The cores and the memory that this process may use."""

import contextlib
import math
import os
import sys
from pathlib import Path

from splice.system.imports import imported

_CGROUP = Path("/sys/fs/cgroup")


def usable_cores(cgroup: Path = _CGROUP) -> int:
    """The physical cores within this process's affinity, capped by its container's CPU quota."""
    # Two hardware threads of one core share its FMA units, so the second adds contention and no speed.
    if sys.platform != "linux":
        return _cores_off_linux()
    cores = {
        _read(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")) or cpu
        for cpu in os.sched_getaffinity(0)
    }
    count = len(cores)
    for folder in _groups(cgroup, "cpu"):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        match (_read(folder / "cpu.max") or version_1).split():
            case [quota, period] if quota.isdigit() and period.isdigit():
                count = min(count, math.ceil(int(quota) / int(period)))
    return max(count, 1)


def _cores_off_linux() -> int:
    psutil = imported("psutil")
    count, process = psutil.cpu_count(logical=False) or os.cpu_count() or 1, psutil.Process()
    # macOS has no affinity, and Windows reports only that within one group of 64 processors.
    if hasattr(process, "cpu_affinity") and (os.cpu_count() or 1) <= 64:
        count = min(count, len(process.cpu_affinity()) or count)
    return count


def usable_memory(cgroup: Path = _CGROUP) -> int:
    """The bytes of the machine's memory and swap, capped by the container's limit."""
    limits = [sys.maxsize]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        swap = _read(Path("/proc/meminfo")).partition("SwapTotal:")[2].split()[:1] or ["0"]
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") + 1024 * int(swap[0]))
    for folder in _groups(cgroup, "memory"):
        if (limit := _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")).isdigit():
            limits.append(int(limit))
    return min(limits)


def _groups(root: Path, controller: str) -> list[Path]:
    """The process's control group and those above it, in both layouts. A container sees its own as the root."""
    folders = [root, root / controller]
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":/")
        if not controllers or controller in controllers.split(","):
            top = root / controller if controllers else root
            folders += [top / each for each in (Path(path), *Path(path).parents)]
    return list(dict.fromkeys(folders))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
