"""The most memory that a process could ever get here. Where Linux does not say, it is infinite."""

import math
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

from moe_train.config.layout import ranks_on_this_machine

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


def machine_memory() -> float:
    """Bytes, with swap. Not only what is free, since other programs may end."""
    return _meminfo("MemTotal") + _meminfo("SwapTotal")


def process_memory() -> float:
    """Bytes, with swap, by `ulimit` and the control groups of a container or a scheduler."""
    return _allowed(_meminfo("SwapTotal"))


def physical_memory() -> float:
    """Bytes, without swap, by the machine and by any container, job or ulimit."""
    return min(_meminfo("MemTotal"), _allowed(swap=0))


def _allowed(swap: float) -> float:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    set_limits = [limit for limit in limits if limit != resource.RLIM_INFINITY]
    return min([math.inf, *set_limits, *_group_limits(swap)])


def _group_limits(swap: float) -> Iterator[float]:
    """A group is also bound by those above it. A container sees its own as the root."""
    for controllers, own in re.findall(r"^\d+:(memory|):/(.*)", _read(_PROC / "self/cgroup"), re.M):
        if ".." in Path(own).parts:  # it lies outside the groups that are mounted here
            continue
        for group in (_CGROUPS / controllers / path for path in (Path(own), *Path(own).parents)):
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
    """Bytes that this rank may still take, if the others on its machine take as many."""
    sharing = ranks_on_this_machine()
    allowed = process_memory() - psutil.Process().memory_info().rss
    return float(min(allowed, psutil.virtual_memory().available / sharing))


def usable_memory() -> float:
    """Bytes, by the machine and by any container, job or ulimit."""
    return min(machine_memory(), process_memory())
