"""Formats a number of bytes, as native/shim/record/report.c does."""

MIB = 1 << 20
GIB = 1 << 30


def size(count: int) -> str:
    count = max(count, 0)
    if count >= GIB:
        return f"{count / GIB:.1f} GiB"
    return f"{count / MIB:.0f} MiB" if count >= MIB or not count else f"{count} bytes"
