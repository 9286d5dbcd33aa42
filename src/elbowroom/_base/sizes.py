"""Formats a number of bytes, as native/shim/report.c does."""

MIB = 1 << 20
GIB = 1 << 30


def size(count: int, *, precise: bool = False) -> str:
    """Return "1.5 GiB" or "512 MiB". `precise` keeps the two decimals of the frameworks' own messages."""
    count = max(count, 0)
    for unit, name, decimals in ((GIB, "GiB", 1), (MIB, "MiB", 0), (1 << 10, "KiB", None)):
        if count >= unit and precise:
            return f"{count / unit:.2f}".removesuffix(".00") + f" {name}"
        if count >= unit and decimals is not None:
            return f"{count / unit:.{decimals}f} {name}"
    return f"{count} bytes" if count or precise else "0 MiB"
