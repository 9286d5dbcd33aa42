"""Takes the shim out of a running program's driver calls, and puts it back.

The CUDA libraries keep the driver's functions in tables. This finds the entries that lead to the shim, and
points them at the driver itself. Calls that allocate or free always go through the shim.
"""

import contextlib
import ctypes
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from cuda.bindings import driver

from elbowroom._cuda import abi

SHIM, DRIVER = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libelbowroom-driver.so")
BYPASSED = re.compile(r"cu(?!GetProcAddress|Mem(?!cpy|set))[A-Z]\w+")
VERSIONS = (4000, 7000, 11030, 12000, 13000)
STREAM_FLAGS = (0, 2)  # the legacy default stream, and one for each thread
M_TRIM_THRESHOLD = -1


def addresses(library: ctypes.CDLL, name: str) -> Iterator[int | None]:
    """Every way in which a library may have found that function."""
    for suffix in ("", "_v2", "_ptsz", "_v2_ptsz"):
        yield ctypes.cast(getattr(library, name + suffix, None), ctypes.c_void_p).value
    for version, flags in itertools.product(VERSIONS, STREAM_FLAGS):
        found = ctypes.c_void_p()
        library.cuGetProcAddress(name.encode(), ctypes.byref(found), version, ctypes.c_uint64(flags))
        yield found.value


def writable_data() -> Iterator[tuple[int, int]]:
    """The start and end of the heap, and of each library's data and the zeroed pages that follow it."""
    library_end = 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, *_, path = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        is_library = ".so" in path
        if access == "rw-p" and (is_library or path == "[heap]" or (path == "0" and start == library_end)):
            yield start, end
        library_end = end if is_library else 0


class Bypass:
    def __init__(self) -> None:
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)  # an entry on the heap must stay mapped
        names = {re.sub(r"_v\d$", "", name) for name in dir(driver) if BYPASSED.fullmatch(name)}
        pairs = (zip(addresses(SHIM, name), addresses(DRIVER, name), strict=True) for name in names)
        behind = {ours: real for ours, real in itertools.chain(*pairs) if ours and real and ours != real}
        self.entries: list[tuple[ctypes.c_uint64, int, int]] = []
        for start, end in writable_data():
            words = np.frombuffer((ctypes.c_char * (end - start)).from_address(start), np.uint64)
            for index in np.flatnonzero((words >= min(behind)) & (words <= max(behind))).tolist():
                entry = ctypes.c_uint64.from_address(start + 8 * index)
                if (ours := entry.value) in behind:
                    self.entries.append((entry, ours, behind[ours]))

    def choose(self, shim: bool) -> None:
        for entry, ours, real in self.entries:
            if entry.value in (ours, real):  # else its memory has been reused
                entry.value = ours if shim else real

    @contextlib.contextmanager
    def past_the_shim(self) -> Iterator[None]:
        self.choose(shim=False)
        try:
            yield
        finally:
            self.choose(shim=True)

    def is_whole(self, work: Callable[[], object]) -> bool:
        """Whether the shim sees that work when it should, and none of it when it should not."""
        SHIM.elbowroom_shared_page.restype = ctypes.c_void_p
        page = abi.Page.from_address(SHIM.elbowroom_shared_page())

        def is_seen() -> bool:
            page.worked = 0
            work()
            return bool(page.worked)

        with self.past_the_shim():
            leaks = any(is_seen() for _ in range(5))  # the governor clears the flag too
        return not leaks and any(is_seen() for _ in range(5))
