"""This process's control groups, of either version: their limits on memory and CPU, and their OOM kills."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_UNLIMITED_BYTES = 1 << 60  # version 1 has a huge number where version 2 has "max"


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def _number(path: Path) -> int | None:
    words = _words(path)
    return int(words[0]) if words and words[0].isdigit() else None


def _table(path: Path) -> dict[str, int]:
    words = _words(path)
    return {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False) if value.isdigit()}


def _folders(proc: Path, controller: str) -> Iterator[Path]:
    """Yield our group's folder and each ancestor's, since any of them may have the tightest limit."""
    try:
        groups = [line.split(":", 2) for line in (proc / "cgroup").read_text(errors="replace").splitlines()]
        lines = (proc / "mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return
    mounts = [line.split() for line in lines if " - cgroup" in line]
    for _, controllers, group in groups:
        for fields in mounts:
            kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
            is_ours = controller in controllers.split(",") and controller in options
            if (kind == "cgroup" and is_ours) or (kind == "cgroup2" and not controllers):
                # In a container the mount may begin at our own group, under a name from outside.
                inside = PurePosixPath(group).is_relative_to(fields[3])
                relative = PurePosixPath(group).relative_to(fields[3]) if inside else PurePosixPath()
                yield from (Path(fields[4], each) for each in (relative, *relative.parents))


def _memory_limit(folder: Path) -> int | None:
    found = [_number(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
    return min((limit for limit in found if limit is not None and limit < _UNLIMITED_BYTES), default=None)


def _cores(folder: Path) -> float | None:
    words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(
        folder / "cpu.cfs_period_us"
    )
    return int(words[0]) / int(words[1]) if len(words) == 2 and words[0].isdigit() else None


def has_own_limit(proc: Path = Path("/proc/self")) -> bool:
    """Return whether our group itself, and not an ancestor, limits memory or CPU."""
    memory, cpu = (next(_folders(proc, controller), None) for controller in ("memory", "cpu"))
    return bool((memory and _memory_limit(memory)) or (cpu and _cores(cpu)))


def machine_oom_kills(vmstat: Path = Path("/proc/vmstat")) -> int | None:
    """Return how many processes the kernel's OOM killer has killed since boot, in any group."""
    words = _words(vmstat)
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else None


def group_oom_kills(proc: Path = Path("/proc/self")) -> int | None:
    """Return the count of OOM kills in our nearest group that keeps one."""
    for folder in _folders(proc, "memory"):
        for name in ("memory.events", "memory.oom_control"):
            if (kills := _table(folder / name).get("oom_kill")) is not None:
                return kills
    return None


class Limits:
    def __init__(self, proc: Path = Path("/proc/self")) -> None:
        self._memory = [folder for folder in _folders(proc, "memory") if _memory_limit(folder)]
        quotas = [(cores, folder) for folder in _folders(proc, "cpu") if (cores := _cores(folder))]
        self.cores: float | None = min(quotas)[0] if quotas else None
        self._accounts = [min(quotas)[1], *_folders(proc, "cpuacct")] if quotas else []

    def memory(self) -> Iterator[tuple[int, int]]:
        """Yield each limit, and what is available under it. Cached files count as available."""
        for folder in self._memory:
            if limit := _memory_limit(folder):
                used = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes") or 0
                stat = _table(folder / "memory.stat")
                cached = sum(
                    stat.get(f"total_{name}", stat.get(name, 0)) for name in ("inactive_file", "active_file")
                )
                yield limit, max(0, min(limit, limit - used + cached))

    def cpu_seconds(self) -> float | None:
        """Return the CPU time used so far by the group that has the CPU quota."""
        for folder in self._accounts:
            if (microseconds := _table(folder / "cpu.stat").get("usage_usec")) is not None:
                return microseconds / 1e6
            if (nanoseconds := _number(folder / "cpuacct.usage")) is not None:
                return nanoseconds / 1e9
        return None
