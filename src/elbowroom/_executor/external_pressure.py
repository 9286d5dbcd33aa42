"""Whether another process is waiting for a GPU, as the governor has told this one's shim."""

from __future__ import annotations

import contextlib
import re
import time
from pathlib import Path
from typing import Any

from elbowroom._cuda import loaded_driver

_YIELD_SECONDS = 3.0  # a little longer than the governor takes to ask again


class Neighbours:
    def __init__(self, ordinal: int) -> None:
        self._page, self._ordinal = _find_shared_page(), ordinal
        self._asked = self._page.reclaims_asked if self._page else 0
        self._yield_until = 0.0

    @property
    def has_shim(self) -> bool:
        return self._page is not None

    @property
    def has_governor(self) -> bool:
        return bool(self._page and self._page.heard_ns)

    def want_room(self) -> bool:
        """While a call is blocked on the GPU, and for a moment after each request for our caches."""
        if not (page := self._page):
            return False
        now = time.monotonic()
        if page.reclaims_asked != self._asked:
            self._asked, self._yield_until = page.reclaims_asked, now + _YIELD_SECONDS
        return bool(now < self._yield_until or now * 1e9 < page.gpus[self._ordinal].ask_until_ns)


def _find_shared_page() -> Any:
    """By its address. Closing its file would drop the lock by which the governor knows us alive."""
    if not hasattr(loaded_driver.loaded(), "elbowroom_join"):
        return None
    from elbowroom._cuda.shared_page import MAGIC, Page

    with contextlib.suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="replace")
        for start in re.findall(r"(?m)^([0-9a-f]+)-\S+ rw-s .*memfd:elbowroom(?: \(deleted\))?$", maps):
            if (page := Page.from_address(int(start, 16))).magic == MAGIC:
                return page
    return None
