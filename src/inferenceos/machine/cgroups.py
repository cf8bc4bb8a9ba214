"""Reads Linux control groups, v1 and v2. The limits of all enclosing groups apply too."""

from pathlib import Path, PurePosixPath

from inferenceos.machine.platform import Limits

_NO_MEMORY_LIMIT = 1 << 60  # v1 spells "unlimited" as a number near 2**63


def read_text(path: Path) -> str:
    """Return a kernel file's content, or "" if this kernel or sandbox does not provide it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def read_counters(path: Path) -> dict[str, int]:
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}


class Cgroups:
    def __init__(self, root: Path, pid: int | None = None) -> None:
        self._cpu = enclosing_groups(root, "cpu", pid)
        self._memory = enclosing_groups(root, "memory", pid)

    def limits(self) -> Limits:
        return Limits(
            cpu_quota=min(filter(None, map(_cpu_quota, self._cpu)), default=None),
            memory_bytes=min(filter(None, map(_memory_limit, self._memory)), default=None),
        )

    def memory_room_bytes(self) -> int | None:
        """Return the memory left under the tightest limit, counting the page cache as free."""
        rooms = []
        for group in self._memory:
            if limit := _memory_limit(group):
                stat = read_counters(group / "memory.stat")
                held = stat.get("anon", stat.get("total_rss", 0))
                rooms.append(limit - held - stat.get("shmem", 0))
        return min(rooms, default=None)

    def throttled_seconds(self) -> float | None:
        stats = [read_counters(group / "cpu.stat") for group in self._cpu]
        seconds = [s["throttled_usec"] / 1e6 for s in stats if "throttled_usec" in s]
        seconds += [s["throttled_time"] / 1e9 for s in stats if "throttled_time" in s]
        return sum(seconds) if seconds else None


def enclosing_groups(root: Path, controller: str, pid: int | None = None) -> list[Path]:
    memberships = {}
    for line in read_text(root / f"proc/{pid or 'self'}/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        memberships.update(dict.fromkeys(controllers.split(","), PurePosixPath(group)))
    version_1 = controller in memberships
    member_of = memberships.get(controller if version_1 else "")
    for line in read_text(root / "proc/self/mountinfo").splitlines():
        fields = line.split()
        mounted, mount_point, kind, options = fields[3], fields[4], fields[-3], fields[-1]
        matches = kind == "cgroup" and controller in options.split(",")
        if member_of and (matches if version_1 else kind == "cgroup2"):
            # A container may have only its own part of the tree mounted.
            inside = member_of.relative_to(mounted) if member_of.is_relative_to(mounted) else Path()
            return [root / mount_point.lstrip("/") / part for part in (inside, *inside.parents)]
    return []


def _cpu_quota(group: Path) -> float | None:
    quota, period = read_text(group / "cpu.max").split() or (
        read_text(group / "cpu.cfs_quota_us"),
        read_text(group / "cpu.cfs_period_us"),
    )
    return int(quota) / int(period) if quota.isdigit() else None


def _memory_limit(group: Path) -> int | None:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [int(text) for name in names if (text := read_text(group / name)).isdigit()]
    return min((limit for limit in limits if limit < _NO_MEMORY_LIMIT), default=None)
