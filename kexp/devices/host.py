"""What the operating system says about this machine and this process. Off Linux, most of it is unknown."""

import contextlib
import ctypes
import functools
import math
import os
import platform
import resource
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from kexp.runtime import openmp

CGROUPS = Path("/sys/fs/cgroup")
CPUS = Path("/sys/devices/system/cpu")
# By version of cgroups: the limit, the usage, and the prefix in memory.stat of counts that include the groups below.
MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
USUAL_CACHE_BYTES = 32 << 20


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    return subprocess.check_output(["sysctl", "-n", name], text=True).strip()


def _cgroup_folders() -> list[Path]:
    """This process's control groups and their parents, any of which may set a limit."""
    folders = []
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or {"cpu", "memory"} & set(controllers.split(",")):
            path = Path(group.lstrip("/"))
            folders += [CGROUPS / controllers / part for part in (path, *path.parents)]
    return folders


def cpu_quota() -> float:
    """How many cores' worth of time a container allows."""
    quotas = [math.inf]
    for folder in _cgroup_folders():
        version_1 = _read(folder / "cpu.cfs_quota_us") + _read(folder / "cpu.cfs_period_us")
        match (_read(folder / "cpu.max") or version_1).split():
            case [quota, period] if quota.isdigit():
                quotas.append(int(quota) / int(period))
    return min(quotas)


def _cpus() -> set[int]:
    """With OMP_PROC_BIND, importing torch binds this thread to one core, so its own affinity says too little."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    return openmp.bound_cpus() or os.sched_getaffinity(0)


def allowed_cpus() -> int:
    return len(_cpus())


@contextlib.contextmanager
def unbound() -> Iterator[None]:
    """Threads and processes that start in this context get every allowed CPU, even where OpenMP has bound this one."""
    with contextlib.ExitStack() as stack:
        if hasattr(os, "sched_setaffinity") and (cpus := openmp.bound_cpus()):
            stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
            os.sched_setaffinity(0, cpus)
        yield


def _physical_cores() -> int:
    """Among the allowed CPUs, the hardware threads of one core count once."""
    siblings = {_read(CPUS / f"cpu{cpu}/topology/thread_siblings_list") for cpu in _cpus()}
    return len(siblings) if all(siblings) else min(psutil.cpu_count(logical=False) or sys.maxsize, allowed_cpus())


def default_threads() -> int:
    """One thread per physical core, within this process's affinity and its container's quota.

    Like torch, it leaves out a Mac's efficiency cores, for which every parallel region would wait.
    """
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return int(_sysctl("hw.perflevel0.physicalcpu"))
    return max(1, int(min(_physical_cores(), cpu_quota())))


def available_bytes() -> int:
    """What the machine and every container around this process have left. Cached files count as free."""
    left = [psutil.virtual_memory().available]
    for folder in _cgroup_folders():
        for limit_file, usage_file, prefix in MEMORY_FILES:
            if (limit := _read(folder / limit_file).strip()).isdigit():
                stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                cached = sum(int(stat.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                left.append(int(limit) - max(0, int(_read(folder / usage_file) or 0) - cached))
    return max(0, min(left))


def cpu_model() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    lines = _read(Path("/proc/cpuinfo")).split("\n\n")[0].splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    numbers = [
        f"{key} {fields[key]}" for key in ("cpu family", "model", "CPU implementer", "CPU part") if key in fields
    ]
    return f"{fields.get('model name', platform.machine())} ({', '.join(numbers)})"


def last_level_cache_bytes(threads: int) -> int:
    """How much that many threads can keep cached. Each socket, or each chiplet, has a last level of its own."""
    caches = {_largest_cache(CPUS / f"cpu{cpu}/cache") for cpu in _cpus()}
    return sum(sorted((size for size, _ in caches), reverse=True)[:threads]) or USUAL_CACHE_BYTES


def cache_levels_bytes(threads: int) -> tuple[int, ...]:
    """How much data that many threads can keep at each level. Those below the last are taken to be a core's own."""
    indices = sorted((CPUS / f"cpu{min(_cpus())}/cache").glob("index*"))
    sizes = [_read(index / "size").strip() for index in indices if _read(index / "type").strip() != "Instruction"]
    own = [threads * (int(size[:-1]) << 10) for size in sizes[:-1] if size.endswith("K")]
    return (*own, last_level_cache_bytes(threads)) if own else ()


@functools.cache
def _largest_cache(folder: Path) -> tuple[int, str]:
    """Its size in bytes, and the CPUs that share it."""
    caches = [(_read(index / "size").strip(), _read(index / "shared_cpu_list")) for index in folder.glob("index*")]
    return max(((int(size[:-1]) << 10, cpus) for size, cpus in caches if size.endswith("K")), default=(0, ""))


def scheduled_ns() -> dict[str, tuple[int, int]]:
    """By thread of this process, the time spent running, and the time spent ready to run but without a core."""
    counters = {task.name: _read(task / "schedstat").split() for task in Path("/proc/self/task").glob("*")}
    return {thread: (int(fields[0]), int(fields[1])) for thread, fields in counters.items() if fields}


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def thermal_events() -> int:
    return int(_read(CPUS / "cpu0/thermal_throttle/package_throttle_count") or 0)


def power_governor() -> str:
    return _read(CPUS / "cpu0/cpufreq/scaling_governor").strip() or "unknown"


def has_glibc() -> bool:
    return sys.platform == "linux" and hasattr(ctypes.CDLL(None), "gnu_get_libc_version")


def retain_freed_memory() -> None:
    """Stop glibc from returning large blocks to the OS; otherwise page faults take most of a kernel's time."""
    if has_glibc():
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)
