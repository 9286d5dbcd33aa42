"""The governor's side of a process's shared page. native/abi/shared_page.h describes each field."""

from __future__ import annotations

import ctypes
import fcntl
import functools
import itertools
import mmap
import os
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from elbowroom._cuda import abi
from elbowroom._cuda.driver import format_uuid
from elbowroom._model.readings import GpuUsage, ParkReason, ProcessReading, Request
from elbowroom._model.shim_enums import Answer, OrderKind, OrderOutcome, ParkBlocker, RequestKind, Residency

_ASK_SECONDS = 2.0
_KEEP_SECONDS = 3.0  # for which a process keeps its host copy, unless it is told to again
_ORDER_SECONDS = 1.0  # how long an order is valid
_MOVES = {  # what each order makes of a process that can obey it
    (OrderKind.PARK, Residency.RESIDENT): Residency.PARKING,
    (OrderKind.PARK, Residency.PARKED): Residency.PARKING,
    (OrderKind.RESTORE, Residency.PARKED): Residency.RESTORING,
    (OrderKind.PROMOTE, Residency.RESIDENT): Residency.REMAPPING,
}
_AT_REST = (Residency.RESIDENT, Residency.PARKED)
_BLOCKERS = sum(ParkBlocker)
_FUTEX = {"x86_64": 202, "aarch64": 98, "ppc64le": 221}.get(os.uname().machine)  # else waiters poll
_FUTEX_WAKE = 1
_FLOCK = struct.Struct("hhqqi4x")
_libc = ctypes.CDLL(None)


class Changes(NamedTuple):
    ended: int
    begun: int
    residency: Residency


class Rescued(NamedTuple):
    library: str
    where: str
    bytes: int


@functools.lru_cache(maxsize=1024)  # a waiting call's line is read again at each poll
def _text(data: bytes) -> str:
    return "".join(filter(str.isprintable, data.decode(errors="replace")))


def _column(mapping: mmap.mmap, array: str, item: type, field: str) -> memoryview:
    """Return a view of one 64-bit field in each item of an array of the page. ctypes reads far slower."""
    place = vars(abi.Page)[array]
    words = memoryview(mapping)[place.offset : place.offset + place.size].cast("Q")
    return words[vars(item)[field].offset // words.itemsize :: ctypes.sizeof(item) // words.itemsize]


def _between(before: Residency, after: Residency) -> Residency:
    """Return the residency that holds for NVML's figures, which were read between these two."""
    if before == after or after not in _AT_REST:
        return after
    if before not in _AT_REST:
        return before
    return Residency.PARKING if after == Residency.PARKED else Residency.RESTORING


class SharedPage:
    def __init__(self, descriptor: int, key: int, pid: int, ancestors: frozenset[int]) -> None:
        """Map the page and take over the descriptor. Raises ValueError for a page of another layout."""
        if os.fstat(descriptor).st_size != ctypes.sizeof(abi.Page):
            raise ValueError("not a shared page")
        mapping = mmap.mmap(descriptor, 0)  # unmapped when the last view goes
        self._page = abi.Page.from_buffer(mapping)
        if self._page.magic != abi.SHARED_PAGE_MAGIC:
            raise ValueError("not a shared page")
        self._descriptor, self._ancestors = descriptor, ancestors
        self._gpus, self._requests = list(self._page.gpus), list(self._page.requests)
        self._known_flags = _column(mapping, "gpus", abi.PageGpu, "known")
        self._questions = _column(mapping, "requests", abi.PageRequest, "question")
        self._uuids: dict[int, str] = {}
        self._worked_at: float | None = None  # since the last reading
        self.key, self.pid, self.job = key, pid, int(self._page.job)

    def close(self) -> None:
        os.close(self._descriptor)

    def changes(self) -> Changes:
        return Changes(self._page.changes_ended, self._page.changes_begun, self._progress()[0])

    def _progress(self) -> tuple[Residency, OrderOutcome]:
        """Return the residency, counting a valid order as begun, and how the latest order has ended.

        The process announces a move before it checks the time, so this reads the time first.
        """
        page = self._page
        is_valid, done = time.monotonic_ns() <= page.order_until_ns, page.order_done
        residency = Residency(min(page.residency, Residency.REMAPPING))
        if page.order == done:
            return residency, OrderOutcome(min(page.order_outcome, OrderOutcome.NO_ROOM))
        if residency not in _AT_REST:
            return residency, OrderOutcome.DONE
        if page.order == page.order_done:  # it has ended since we read `done`
            return self._progress()
        kind = OrderKind(min(page.order % (1 << abi.ORDER_BITS), OrderKind.PROMOTE))
        if is_valid:
            return _MOVES.get((kind, residency), residency), OrderOutcome.DONE
        return residency, OrderOutcome.IGNORED

    def sample_work(self) -> None:
        """Note the time if the process has used a GPU since the last sample, which dates its idleness."""
        if self._page.worked:
            self._page.worked = 0
            self._worked_at = time.monotonic()

    def read(self, before: Changes) -> ProcessReading:
        """Read the page. `before` is the result of `changes` from before NVML was read."""
        alive = self._is_alive()  # first, so that the last reading has the final residency and peak
        page, (latest, outcome) = self._page, self._progress()
        residency = _between(before.residency, latest)
        self.sample_work()
        worked_at, self._worked_at = self._worked_at, None
        reclaiming = page.reclaims_asked != page.reclaims_done
        for index in itertools.compress(range(abi.MAX_GPUS), self._known_flags.tolist()):
            if index not in self._uuids:
                self._uuids[index] = format_uuid(bytes(self._gpus[index].uuid))
        requests = tuple(self._read_requests()) if alive else ()
        holdings = {
            name: GpuUsage(
                gpu.bytes,
                gpu.peak_bytes,
                gpu.contexts,
                gpu.reclaimed_bytes,
                gpu.reclaimed_down_to_bytes,
                gpu.movable_bytes,
                gpu.swapped_bytes,
                gpu.overflow_bytes,
                min(gpu.overflow_cost, 100),
                gpu.own_overflow_limit,
            )
            for name, gpu in self._known()
        }
        return ProcessReading(
            key=self.key,
            pid=self.pid,
            job=self.job,
            holdings=holdings,
            requests=requests,
            alive=alive,
            steady=before.ended == page.changes_begun and latest == before.residency,
            worked=worked_at is not None,
            worked_at=worked_at,
            blockers=ParkBlocker(page.park_blockers & _BLOCKERS),
            residency=residency,
            order_outcome=outcome,
            linked=bool(page.is_linked),
            park_reason=ParkReason(min(page.park_reason, max(ParkReason))),
            reclaiming=reclaiming,
            is_ending=bool(page.is_ending),
            ancestors=self._ancestors,
            is_kernel=bool(page.is_kernel),
            spare_copy_bytes=page.spare_copy_bytes,
        )

    def post(self, now: float, blocked: set[str], capacities: dict[str, int]) -> None:
        """Write the heartbeat, the GPUs on which the process must ask first, and its capacity on each."""
        for name, gpu in self._known():
            gpu.ask_until_ns = int((now + _ASK_SECONDS) * 1e9) if name in blocked else 0
            gpu.capacity_bytes = capacities.get(name, 0)
        self._page.heartbeat_ns = int(now * 1e9)

    def post_limits(self, max_wait: float | None, overflows: dict[str, tuple[int, int]]) -> None:
        """Write its job's --max-wait, and for each GPU its overflow limit and the most overflow possible."""
        self._page.max_wait_ns = 0 if max_wait is None else 1 + int(max_wait * 1e9)
        for name, gpu in self._known():
            gpu.overflow_limit, gpu.most_overflow_bytes = overflows.get(name, (0, 0))

    def post_rooms(self, measured_at: float, rooms: dict[str, int | None]) -> None:
        """Write what the process could have of each GPU. With None, it goes by the driver's figure."""
        for name, gpu in self._known():
            gpu.room = 0 if (room := rooms.get(name)) is None else 1 + room
            gpu.room_measured_ns = int(measured_at * 1e9)

    def post_allowances(self, allowances: dict[str, int | None]) -> None:
        """Write what the process may hold of each GPU before it asks. With None, there is no limit."""
        for name, gpu in self._known():
            gpu.allowance = 0 if (allowance := allowances.get(name)) is None else 1 + allowance

    def keep_copy(self, now: float, least_bytes: int | None) -> None:
        """Have the process keep its spare host copy and grow it to that size or, with None, give it back."""
        page = self._page
        page.keep_copy_until_ns = 0 if least_bytes is None else int((now + _KEEP_SECONDS) * 1e9)
        was_wanted, page.wanted_copy_bytes = page.wanted_copy_bytes, least_bytes or 0
        if least_bytes and not was_wanted:
            self._wake()

    def note(self, park_reason: ParkReason) -> None:
        """Store why the process is parked, which a later governor could not find out."""
        self._page.park_reason = park_reason

    def order(self, kind: OrderKind, size_bytes: int) -> None:
        page = self._page
        page.order_bytes = size_bytes
        page.order_until_ns = time.monotonic_ns() + int(_ORDER_SECONDS * 1e9)
        page.order = ((page.order >> abi.ORDER_BITS) + 1) << abi.ORDER_BITS | kind
        self._wake()

    def answer(self, slot: int, question: int, answer: Answer) -> None:
        self._requests[slot].answer = question << abi.ANSWER_BITS | answer
        self._wake()

    def tell(self, texts: list[str]) -> None:
        """Have a waiting call print the texts."""
        lines = "\n".join(f"elbowroom: {text}" for text in texts)
        self._page.notice = lines.encode(errors="replace")[: abi.NOTICE_SIZE - 2] + b"\n"
        self._page.has_notice = 1
        self._wake()

    def withdraw_notice(self) -> None:
        self._page.has_notice = 0

    def set_flight_folder(self, folder: str) -> None:
        """Tell a standalone process where to write its notes."""
        if len(path := os.fsencode(folder)) < abi.FOLDER_SIZE:
            self._page.flight_folder = path

    @property
    def watches_exit(self) -> bool:
        """Whether the process reports its own exit status."""
        return bool(self._page.watches_exit)

    @property
    def exit_status(self) -> int | None:
        return (self._page.exit_status - 1) % 256 if self._page.exit_status else None

    def ask_for_caches(self) -> None:
        self._page.reclaims_asked += 1
        self._wake()

    def ask_for_cache_sizes(self) -> None:
        """Have the process measure its caches, which it usually does within milliseconds."""
        self._page.sizes_asked += 1
        self._wake()

    def ask_for_usage(self) -> None:
        """Have the process write a note of what fills its memory to its flight record."""
        self._page.usage_asked += 1
        self._wake()

    def cached_bytes(self) -> dict[str, int]:
        """Return what the process could free on each GPU for which that has been measured."""
        if self._page.residency != Residency.RESIDENT:
            return {}
        return {name: cached - 1 for name, gpu in self._known() if (cached := gpu.cached)}

    def take_rescues(self) -> list[Rescued]:
        """Return the rescues that no governor has read yet."""
        page, found = self._page, []
        latest = page.rescues
        for number in range(max(page.rescues_read, latest - abi.RESCUE_NOTES) + 1, latest + 1):
            shared = page.rescue_notes[number % abi.RESCUE_NOTES]
            if shared.number < number:  # it is being written
                break
            copy = abi.RescueNote.from_buffer_copy(shared)
            if shared.number == number:
                found.append(Rescued(_text(copy.library), _text(copy.where), copy.bytes))
            page.rescues_read = number
        return found

    def _known(self) -> Iterator[tuple[str, abi.PageGpu]]:
        return ((name, self._gpus[index]) for index, name in self._uuids.items())

    def _is_alive(self) -> bool:
        holder = fcntl.fcntl(self._descriptor, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        return bool(_FLOCK.unpack(holder)[0] != fcntl.F_UNLCK)

    def _read_requests(self) -> Iterator[Request]:
        questions = self._questions.tolist()
        for slot in itertools.compress(range(abi.MAX_REQUESTS), questions):
            question, copy = questions[slot], abi.PageRequest.from_buffer_copy(self._requests[slot])
            if copy.gpu in self._uuids and 1 <= copy.kind <= len(RequestKind):
                yield Request(
                    slot=slot,
                    question=question,
                    kind=RequestKind(copy.kind),
                    gpu=self._uuids[copy.gpu],
                    bytes=copy.bytes,
                    since=copy.since_ns / 1e9,
                    alive_at=copy.alive_ns / 1e9,
                    answered=copy.answer >> abi.ANSWER_BITS == question,
                    where=_text(copy.where),
                    is_movable=bool(copy.is_movable),
                    has_fallback=bool(copy.has_fallback),
                )

    def _wake(self) -> None:
        # Not atomic, so the step is large: the result cannot be a value that the process has just counted to.
        self._page.futex += 1 << 16
        if _FUTEX:
            futex = ctypes.byref(self._page, vars(abi.Page)["futex"].offset)
            _libc.syscall(ctypes.c_long(_FUTEX), futex, ctypes.c_long(_FUTEX_WAKE), ctypes.c_long(1 << 30))
