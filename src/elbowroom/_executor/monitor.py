"""The thread that keeps time: it widens, samples, reads the devices, and ends the others."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from typing import TYPE_CHECKING, cast

import psutil

from elbowroom._executor.call import Call
from elbowroom._executor.device import Reading, Venue
from elbowroom._executor.policy.device_budget import Lane

if TYPE_CHECKING:
    from elbowroom._executor.engine import Engine

_BRISK_SECONDS, _SLOW_SECONDS, _IDLE_SECONDS = 0.004, 0.05, 0.25
_BRISK_FOR_SECONDS = 1.0  # after a task has ended, or the queue has ceased to be empty
_SURVEY_SECONDS = 0.1
_CPU_SECONDS = 2.0  # between readings of the workers' CPU time
_ACTIVE_SHARE = 0.05  # of a core; a thread that polls for something uses less
_LIBRARY_BYTES = 256 << 20  # that cuBLAS and its like may want from the driver, where no cache can help


class Monitor:
    def __init__(self, engine: weakref.ref[Engine]) -> None:
        self.is_over = False
        self._find_engine = engine
        self._thread: threading.Thread | None = None
        self._is_brisk = False
        self._surveyed_at = self._cpu_read_at = 0.0
        self._cpu_seconds: dict[int, float] = {}  # by thread
        self._first_cached_bytes: dict[Lane, int] = {}  # the program's own, which no budget covers
        self._stuck_bytes = [0] * len(self._engine.lanes)  # cached, and left by the last trim

    @property
    def _engine(self) -> Engine:
        engine = self._find_engine()
        assert engine
        return engine

    def wake(self) -> None:
        """Under the engine's lock."""
        if self._thread is None:
            thread = threading.Thread(
                target=self._watch, args=(self._engine,), name="elbowroom-monitor", daemon=True
            )
            thread.start()
            self._thread = thread
        if not self._is_brisk:
            self._is_brisk = True
            self._engine.mailbox.ring()

    def join(self, seconds: float | None = None) -> None:
        with self._engine.lock:
            if self._thread is None:
                self.is_over = True
                return
        self._thread.join(seconds)

    def forget_thread(self) -> None:
        self._thread = None

    def freshen(self, *, always: bool = False) -> None:
        """Before work begins after a pause, in which the program may have taken any amount of memory."""
        now = time.monotonic()
        if always or now - self._surveyed_at >= _SURVEY_SECONDS:
            self._surveyed_at = now
            for lane, venue in zip(self._engine.lanes, self._engine.venues, strict=True):
                self._survey(lane, venue)

    def _watch(self, engine: Engine) -> None:
        scheduler = engine.scheduler
        seconds: float | None = _BRISK_SECONDS
        while True:
            engine.mailbox.sleep(seconds)
            with contextlib.suppress(Exception):  # if it matters, a task will meet it; this thread must live
                for lane, venue in zip(engine.lanes, engine.venues, strict=True):
                    if lane.admitted and venue.neighbours and venue.neighbours.has_shim:
                        for worker in list(engine.crews[lane.index].workers):
                            worker.allocations.serve_shim()
                engine.traffic.tidy()
                for lane, venue in zip(engine.lanes, engine.venues, strict=True):
                    if lane.admitted and not venue.is_parked:
                        self._sample(lane, venue)
                if (now := time.monotonic()) - self._surveyed_at >= _SURVEY_SECONDS:
                    self._look_around(now)
                if scheduler.busy and now - max(self._cpu_read_at, scheduler.progress_at) >= _CPU_SECONDS:
                    self._note_activity(now)
            with engine.lock:
                scheduler.tick(now := time.monotonic())
                engine.dispatch(now)
                has_work = bool(scheduler.unfinished or scheduler.busy or engine.traffic.arriving)
                if scheduler.is_closed and not has_work:
                    self.is_over = True
                    leaving = [thread for crew in engine.crews for thread in crew.retire()]
                    break
                seconds = self._pause(now, has_work)
            with contextlib.suppress(Exception):
                engine.traffic.storeroom.tidy()  # of what has just been freed: it may sleep for long now
        for thread in (*leaving, *engine.traffic.stop()):
            thread.join()
        engine.catch_up()

    def _pause(self, now: float, has_work: bool) -> float | None:
        engine = self._engine
        quiet_seconds = now - engine.scheduler.progress_at
        self._is_brisk = quiet_seconds < (_BRISK_FOR_SECONDS if has_work else _SLOW_SECONDS)
        if self._is_brisk or engine.traffic.arriving:
            return _BRISK_SECONDS
        if has_work:
            return _SLOW_SECONDS
        return (
            _IDLE_SECONDS
            if any(venue.neighbours and venue.neighbours.has_shim for venue in engine.venues)
            else None
        )

    def _sample(self, lane: Lane, venue: Venue) -> None:
        engine = self._engine
        with engine.lock:
            watched = [
                (call, call.measurement)
                for call in cast("dict[Call, None]", lane.admitted)
                if call.measurement and (call.measurement.is_sampled or not call.footprint.family.known)
            ]
        if not watched:
            return
        used_bytes = venue.used_bytes()
        with engine.lock:
            for call, measurement in watched:
                if call.measurement is measurement:
                    seen_bytes = measurement.sample(used_bytes, engine.scheduler.crowd(call))
                    if not call.footprint.family.known:
                        engine.scheduler.glimpse(call, seen_bytes, time.monotonic())

    def _note_activity(self, now: float) -> None:
        """A worker that waits for its stream spins, so CPU time shows GPU work too."""
        before, least_seconds = self._cpu_seconds, _ACTIVE_SHARE * (now - self._cpu_read_at)
        self._cpu_seconds = {
            each.id: each.user_time + each.system_time for each in psutil.Process().threads()
        }
        self._cpu_read_at = now
        for lane, crew in zip(self._engine.lanes, self._engine.crews, strict=True):
            threads = [
                worker.thread.native_id or 0 for worker in list(crew.workers) if worker.call not in lane.waits
            ]
            if any(self._cpu_seconds.get(each, 0) - before.get(each, 0) > least_seconds for each in threads):
                lane.active_at = now

    def _look_around(self, now: float) -> None:
        engine = self._engine
        for lane, venue in zip(engine.lanes, engine.venues, strict=True):
            lane.is_yielding = bool(venue.neighbours and venue.neighbours.want_room())
            if venue.is_parked or not (engine.scheduler.unfinished or lane.is_yielding or lane.data.bytes):
                continue
            self._surveyed_at = now
            if lane.is_yielding:
                with engine.lock:
                    engine.crews[lane.index].retire(keeping=0 if lane.busy else 1)
                    engine.traffic.send_off(lane, lane.make_room(everything=True))
            if reading := self._survey(lane, venue):
                self._trim(lane, venue, reading)

    def _trim(self, lane: Lane, venue: Venue, reading: Reading) -> None:
        """Each stream has a cache of its own, and blocks of odd sizes pile up in all of them.

        Freeing them waits for every kernel, so it is done only when they are in somebody's way.
        """
        stuck_bytes = self._stuck_bytes[lane.index] = min(self._stuck_bytes[lane.index], reading.cached_bytes)
        allowed_bytes = lane.limit_bytes + self._first_cached_bytes[lane]
        if lane.is_yielding:
            allowed_bytes = 0
        elif reading.free_bytes < _LIBRARY_BYTES:
            allowed_bytes = max(_LIBRARY_BYTES, lane.capacity_bytes // 2)
        if reading.cached_bytes - stuck_bytes > allowed_bytes:
            venue.trim()
            if after := self._survey(lane, venue):
                self._stuck_bytes[lane.index] = after.cached_bytes

    def _survey(self, lane: Lane, venue: Venue) -> Reading | None:
        try:
            reading = venue.read()
        except Exception:
            return None
        with self._engine.lock:
            self._engine.mailbox.empty()
            self._first_cached_bytes.setdefault(lane, reading.cached_bytes)
            if (crew := self._engine.crews[lane.index]).is_settled:
                lane.audit_workers(reading.outside_pools_bytes, len(crew.cold))
            # CuPy counts an allocation that waits in the shim as if it had the block in its cache.
            if not any(wait.has_failed for wait in lane.waits.values()):
                lane.survey(reading.available_bytes, venue.margin)
        return reading
