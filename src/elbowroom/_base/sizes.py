"""Sizes in words. It imports nothing, so that a view need not load the core for it."""

MIB = 1 << 20
GIB = 1 << 30


def size(count: int) -> str:
    count = max(count, 0)
    if count >= GIB:
        return f"{count / GIB:.1f} GiB"
    return f"{count / MIB:.0f} MiB" if count >= MIB or not count else f"{count} bytes"
