"""Reads the layout of the machine from Linux, Windows or macOS."""

import ctypes
import math
import os
import struct
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from .._vocabulary.machine import Machine

_SLOW_CAPACITY = 0.6
"""A core is slow if it has less than this share of the fastest core's capacity.

Arm's middle cores lie above this share, and its little cores below.
"""


def this_machine() -> Machine:
    if sys.platform == "linux":
        return read_linux(Path("/"), os.sched_getaffinity(0))
    elif sys.platform == "win32":
        import psutil

        size, query = ctypes.c_ulong(), ctypes.windll.kernel32.GetSystemCpuSetInformation
        query(None, 0, ctypes.byref(size), None, 0)
        query(records := ctypes.create_string_buffer(size.value), size, ctypes.byref(size), None, 0)
        return read_windows(records.raw, psutil.Process().cpu_affinity())
    else:
        fast, size = ctypes.c_int(), ctypes.c_size_t(4)
        name = b"hw.perflevel0.physicalcpu"
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(fast), ctypes.byref(size), None, 0)
        cpus = range(os.cpu_count() or 1)  # Apple's silicon has no SMT.
        return Machine.of(([cpu] for cpu in cpus), slow=cpus[fast.value :])


def read_windows(records: bytes, allowed: Collection[int]) -> Machine:
    """Read the layout from `SYSTEM_CPU_SET_INFORMATION` records.

    Only processor group 0 is read, since a process starts in a single group.
    """
    cores, classes, start = defaultdict(set), {}, 0
    while start < len(records):
        size, group, cpu, core, speed_class = struct.unpack_from("<I8xHBB2xB", records, start)
        start += size
        if group == 0 and cpu in allowed:
            cores[core].add(cpu)
            classes[cpu] = speed_class
    slow = [cpu for cpu, speed_class in classes.items() if speed_class < max(classes.values())]
    return Machine.of(cores.values() or ([cpu] for cpu in allowed), slow)


def read_linux(root: Path, allowed: set[int]) -> Machine:
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in allowed}
    cores = [
        _cpu_list(folder / "topology/thread_siblings_list") & allowed | {cpu}
        for cpu, folder in folders.items()
    ]
    capacities = {cpu: _number(folder / "cpu_capacity") for cpu, folder in folders.items()}
    least = _SLOW_CAPACITY * max(capacities.values())
    slow = {cpu for cpu, capacity in capacities.items() if capacity < least}
    slow |= _cpu_list(root / "sys/devices/cpu_atom/cpus")  # Intel's efficiency cores.
    return Machine.of(cores, slow)._replace(
        quota=min(map(_quota, _cgroups(root, "cpu")), default=math.inf),
        spare_threads=min(map(_spare_threads, _cgroups(root, "pids")), default=math.inf),
        can_pin=len(allowed) > 1,
    )


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup folders and their ancestors, for cgroup versions 1 and 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(name.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _quota(cgroup: Path) -> float:
    words = _text(cgroup / "cpu.max").split() or [
        _text(cgroup / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    return int(words[0]) / int(words[1]) if words[0].isdigit() else math.inf


def _spare_threads(cgroup: Path) -> float:
    return _number(cgroup / "pids.max") - _number(cgroup / "pids.current", 0)


def _cpu_list(path: Path) -> set[int]:
    """Read a set of CPUs from a file with text such as `0-3,8`."""
    ranges = (part.split("-") for part in _text(path).split(",") if part)
    return {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}


def _number(path: Path, otherwise: float = math.inf) -> float:
    return int(text) if (text := _text(path)).isdigit() else otherwise


def _text(path: Path) -> str:
    """Read a file, or give "" if that fails. Kernels and sandboxes differ in which they have."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
