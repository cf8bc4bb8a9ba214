KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


def size_text(size_bytes: float | None) -> str:
    if size_bytes is None:
        return "unknown"
    if size_bytes >= GIB:
        return f"{size_bytes / GIB:.2f} GiB"
    return f"{size_bytes / MIB:.1f} MiB" if size_bytes >= MIB else f"{size_bytes / KIB:.1f} KiB"


def duration_text(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
