"""The most memory that a process could ever get here. Where Linux does not say, it is infinite."""

import math
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from moe_train.config.layout import ranks_on_this_machine

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")


def machine_memory() -> float:
    """Return the machine's bytes, with swap. All count, since other programs may end."""
    return _meminfo("MemTotal") + _meminfo("SwapTotal")


def process_memory() -> float:
    """Return the bytes, with swap, that `ulimit` and any container or scheduler allow."""
    return _allowed(_meminfo("SwapTotal"))


def physical_memory() -> float:
    """Return the bytes, without swap, that the machine and any limits allow."""
    return min(_meminfo("MemTotal"), _allowed(swap=0))


def _allowed(swap: float) -> float:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    set_limits = [limit for limit in limits if limit != resource.RLIM_INFINITY]
    return min([math.inf, *set_limits, *_group_limits(swap)])


def _group_limits(swap: float) -> Iterator[float]:
    """Yield the limits of this process's control groups, and of those above them."""
    memberships = re.findall(r"^\d+:(memory|):/(.*)", _read(_PROC / "self/cgroup"), re.M)
    for controllers, name in memberships:
        if ".." in Path(name).parts:  # it lies outside the groups that are mounted here
            continue
        for group in (_CGROUPS / controllers / path for path in (Path(name), *Path(name).parents)):
            if controllers:  # version 1
                yield _limit(group / "memory.limit_in_bytes") + swap
                yield _limit(group / "memory.memsw.limit_in_bytes")
            else:
                yield _limit(group / "memory.max") + min(swap, _limit(group / "memory.swap.max"))


def _meminfo(key: str) -> float:
    found = re.search(rf"^{key}:\s*(\d+) kB", _read(_PROC / "meminfo"), re.M)
    return 1024 * int(found[1]) if found else math.inf


def _limit(path: Path) -> float:
    return int(text) if (text := _read(path).strip()).isdigit() else math.inf


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def room_for_a_copy() -> float:
    """Return the bytes that this rank may still take, if the others here take as many."""
    sharing = ranks_on_this_machine()
    allowed = process_memory() - psutil.Process().memory_info().rss
    return float(min(allowed, psutil.virtual_memory().available / sharing))


def usable_memory() -> float:
    """Return the bytes, with swap, that the machine and any limits allow."""
    return min(machine_memory(), process_memory())
