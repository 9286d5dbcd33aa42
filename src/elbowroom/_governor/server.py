"""The governor's loop: answer requests, poll the machine as often as is useful, and exit when idle."""

from __future__ import annotations

import contextlib
import math
import os
import select
import socket
import time

from elbowroom._base.messages import some
from elbowroom._core import turns
from elbowroom._governor.connection import Connection
from elbowroom._governor.handlers import dispatch
from elbowroom._governor.observe.observer import Observer
from elbowroom._governor.queue import ownership
from elbowroom._governor.queue.jobs import Jobs
from elbowroom._governor.queue.programs import Programs
from elbowroom._governor.queue.pruning import Pruner
from elbowroom._governor.queue.store import Store
from elbowroom._model.readings import ParkReason
from elbowroom._protocol import wire
from elbowroom._protocol.governor_config import GovernorConfig

WATCH_SECONDS = 0.005  # between readings of free memory alone, while a call waits for some
SAMPLE_SECONDS = 0.04  # between looks at whether a service or a kernel that takes turns has used the GPU
FAST_POLL_SECONDS = 0.1
SLOW_POLL_SECONDS = 1.0  # the shim notifies a governor that has not polled for 1.5 s
YOUNG_SECONDS = 30.0  # for this long a working process loads modules, which only NVML sees
IDLE_SECONDS = float(os.environ.get("_ELBOWROOM_IDLE_SECONDS", 60))
CLOSING_SECONDS = 30.0
_PROMPT_SECONDS = 0.002  # a poll that takes less CPU time than this may follow the last one at once
_REST_FACTOR, _MOST_REST_SECONDS = 2, 0.25  # after a longer one, notifications are gathered for a while
_RECONNECT_SECONDS = 0.3  # a waiting call that has had no governor for 200 ms tries every 20 ms
_REOPEN_SECONDS = 10.0
_NAMED_JOBS = 10


def _bind(path: str, kind: int) -> socket.socket:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    bound = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
    if kind == socket.SOCK_DGRAM:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    bound.bind(path)
    return bound


class Server:
    def __init__(self, config: GovernorConfig) -> None:
        places, settings = config
        store = Store(places.store, places.create)
        store.skip_ids(
            int(stem) for name in os.listdir(f"{places.state}/logs") if (stem := name[:-4]).isdecimal()
        )
        self._places = places
        self._notify_socket = _bind(places.notify_socket, socket.SOCK_DGRAM)
        self._jobs = jobs = Jobs(config, store, Observer(self._notify_socket))
        if any(job.gpus for job in jobs.state.running.values()):
            time.sleep(_RECONNECT_SECONDS)  # or a queued job would start ahead of a blocked one
        notices = [store.notice, _lost_in_restart(ownership.end_orphans(jobs, watched=False))]
        jobs.notices += filter(None, notices)
        self._programs = Programs(jobs)
        self._pruner = Pruner(places, store, settings.keep_seconds)
        self._listener = _bind(places.socket, socket.SOCK_STREAM)
        self._listener.listen(socket.SOMAXCONN)
        self._inode = os.stat(places.socket).st_ino
        self._clients: dict[int, Connection] = {}
        self._busy_at = time.monotonic()
        self._disconnected_at = -math.inf
        self._poll_at = self._rest_until = self._reopen_at = 0.0
        self._sampled: set[int] = set()
        jobs.poll()

    def serve(self) -> None:
        while self._is_reachable() and not self._is_done():
            self._run_once()
        if self._is_reachable():
            os.unlink(self._places.socket)
            os.unlink(self._places.notify_socket)
        self._jobs.store.close()

    def _is_reachable(self) -> bool:
        """Return whether our socket is still there. If it was deleted, the supervisors start a successor."""
        try:
            return os.stat(self._places.socket).st_ino == self._inode
        except OSError:
            return False

    def _is_done(self) -> bool:
        now = time.monotonic()
        if self._jobs.is_handing_over:
            return True
        if (since := self._jobs.closing_since) is not None:
            return not self._jobs.supervised or now - since > CLOSING_SECONDS
        if self._jobs.live or self._clients or self._jobs.observer.shared_pages:
            self._busy_at = now
        return now - self._busy_at > IDLE_SECONDS

    def _run_once(self) -> None:
        jobs = self._jobs
        watching = any(gpu.blocked for gpu in jobs.state.gpus.values())
        sockets = select.poll()
        sockets.register(self._listener, select.POLLIN)
        sockets.register(self._notify_socket, select.POLLIN)
        for descriptor, client in self._clients.items():
            sockets.register(descriptor, select.POLLIN | (select.POLLOUT if client.unsent else 0))
        wait_seconds = max(0.0, self._poll_at - time.monotonic())
        if self._sampled:
            wait_seconds = min(wait_seconds, SAMPLE_SECONDS)
        ready = dict(sockets.poll(1000 * (min(wait_seconds, WATCH_SECONDS) if watching else wait_seconds)))
        for key in self._sampled & jobs.observer.shared_pages.keys():
            jobs.observer.shared_pages[key].sample_work()

        if self._listener.fileno() in ready:
            self._accept()
        if self._notify_socket.fileno() in ready:
            jobs.receive_pages()  # even at rest: a process that finds the socket full goes ahead unasked
            self._poll_at = min(self._poll_at, self._rest_until)
        elif watching and time.monotonic() >= self._rest_until and jobs.observer.free_memory_changed():
            self._poll_at = self._rest_until
        due = time.monotonic() >= self._poll_at
        for descriptor in ready.keys() & self._clients.keys():
            due |= self._serve_client(self._clients[descriptor])
        if due:
            self._poll()
        for client in self._clients.values():
            client.flush()
        self._pruner.prune_if_due()

    def _poll(self) -> None:
        jobs, began, cpu_began = self._jobs, time.monotonic(), time.thread_time()
        ownership.end_orphans(jobs)
        if jobs.state.queue and not jobs.state.gpus and began >= self._reopen_at:
            self._reopen_at = began + _REOPEN_SECONDS
            jobs.observer.gpus.open()
        self._programs.accept()
        jobs.poll()
        self._programs.answer()
        now, excess_seconds = time.monotonic(), time.thread_time() - cpu_began - _PROMPT_SECONDS
        # A long queue, or many processes, take a while to go through, and must not cost a whole core.
        self._rest_until = now + min(_MOST_REST_SECONDS, _REST_FACTOR * max(0.0, excess_seconds))
        self._poll_at = now + min(SLOW_POLL_SECONDS, max(self._interval(now), 10 * (now - began)))
        self._poll_at = min(self._poll_at, max(turns.next_rest_at(jobs.state), self._rest_until))
        self._sampled = {each.reading.key for each in turns.in_the_way(jobs.state)}

    def _interval(self, now: float) -> float:
        state = self._jobs.state
        if now - self._disconnected_at < 1 and ownership.disconnected(self._jobs):
            return WATCH_SECONDS  # a dying process closes its socket a moment before it is dead
        is_changing = any(
            process.reading.requests
            or process.is_moving
            or process.park_reason == ParkReason.RESTORE_REQUESTED
            or (process.park_reason == ParkReason.MANUAL and not process.is_parked)
            or (now - process.seen_at < YOUNG_SECONDS and now - process.worked_at < 0.5)
            for process in state.processes.values()
        )
        is_starting = state.queue or self._jobs.launcher.holdup or self._jobs.observer.placement_questions
        return FAST_POLL_SECONDS if is_changing or is_starting else SLOW_POLL_SECONDS

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                if (pid := wire.peer_pid(connection)) is None:
                    connection.close()
                else:
                    self._clients[connection.fileno()] = Connection(connection, pid)

    def _serve_client(self, client: Connection) -> bool:
        """Answer its requests, and return whether a poll is due."""
        messages = client.receive()
        for message in messages:
            client.send("reply", dispatch.answer(self._jobs, client, message))
        if client.gone:
            del self._clients[client.socket.fileno()]
            client.socket.close()
            ownership.on_disconnect(self._jobs, client)
            self._disconnected_at = time.monotonic()
        return bool(messages) or (client.gone and bool(ownership.disconnected(self._jobs)))


def _lost_in_restart(numbers: list[int]) -> str | None:
    if not numbers:
        return None
    which = (
        f"jobs {some(list(map(str, numbers)), _NAMED_JOBS)} were" if numbers[1:] else f"job {numbers[0]} was"
    )
    return (
        f"the machine restarted, and {which} lost. `elbowroom explain --job {numbers[0]}` shows the last that"
        f" was recorded, and `elbowroom rerun {numbers[0]}` runs it again."
    )
