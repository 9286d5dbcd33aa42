"""Scripted processes that treat the fake driver and the core as the shim does."""

from dataclasses import replace

from elbowroom._base.sizes import GIB
from elbowroom._model.readings import (
    GpuUsage,
    ParkBlocker,
    ParkReason,
    ProcessReading,
    Request,
    RequestKind,
    Residency,
)

CONTEXT = ("context",)
FLUSH = ("flush",)
ENDING = ("ending",)  # its interpreter begins to shut down
SEND = ("send",)  # more than a pipe holds, so it blocks until the next job of its pipeline has read it
RECEIVE = ("receive",)
# Seconds for a move, and for each GiB of it, much as on an H200.
LEAVING_SECONDS, RETURNING_SECONDS = (0.25, 0.5), (0.4, 0.15)


def take(size):
    return ("take", int(size))


def probe(size):
    """Take it if it can be had, as a batch-size finder does."""
    return ("probe", int(size))


def drop(count=1):
    """Return the newest blocks to the process's cache."""
    return ("drop", count)


def free(count=1):
    """Return the newest blocks to the driver."""
    return ("free", count)


def launch(size):
    """A call that has no size, and takes this much implicitly."""
    return ("launch", int(size))


def work(seconds):
    return ("work", seconds)


def sleep(seconds):
    return ("sleep", seconds)


def compute(seconds, cores=1.0):
    return ("compute", seconds, cores)


def tie(bit):
    return ("tie", bit)


def ram(size):
    return ("ram", int(size))


def inside(script, **options):
    """Run a nested job, and wait for it."""
    return ("inside", script, options)


def join(position):
    """Wait for the end of another process of the same job, as the writer of a full pipe to it does."""
    return ("join", position)


def hold(size, seconds):
    return [CONTEXT, take(size), work(seconds)]


def ramp(size, seconds, parts=4):
    """Grow in several calls, which is what lets two jobs deadlock."""
    return [CONTEXT, *[take(size / parts), work(0.25)] * parts, work(seconds)]


class OutOfMemory(Exception):
    pass


class Process:
    def __init__(self, machine, pid, job, gpu, script, ancestors=frozenset()):
        self.machine, self.pid, self.job, self.gpu, self.ancestors = machine, pid, job, gpu, ancestors
        self.blocks, self.cache = [], []
        self.implicit = self.contexts = self.peak = self.ram_bytes = self.questions = 0
        self.cores = 0.0
        self.reclaimed = (0, 0)
        self.request = self.verdict = self.since = None
        self.worked = self.reclaiming = self.crashed = self.is_ending = False
        self.alive = True
        self.refused = []
        self.waited = False
        self.entered_at = None
        self.place, self.ties = (
            Residency.RESIDENT,
            ParkBlocker.NONE if machine.parking else ParkBlocker.UNSUPPORTED,
        )
        self.park_reason, self.noted_implicit = ParkReason.NONE, 0
        self.arrives_at = self.knock = self.void_to = self.blocked_on = self.sibling = None
        self.parks = 0
        self.is_working = self.is_stopped = self.has_claimed = self.was_robbed = False
        self.life = self._live(script)

    @property
    def bytes(self):
        return sum(self.blocks) + sum(self.cache)

    @property
    def footprint(self):
        return self.bytes + self.implicit

    @property
    def held(self):
        is_there = self.place in (Residency.RESIDENT, Residency.PARKING) or self.has_claimed
        return self.footprint if is_there else 0

    @property
    def host_bytes(self):
        return self.ram_bytes + (self.footprint if self.place != Residency.RESIDENT else 0)

    def obey(self, *, park):
        assert self.place == (Residency.RESIDENT if park else Residency.PARKED)
        assert not (park and self.ties), "it was parked although it cannot be"
        self.void_to = self.place if self.is_stopped else None
        self.place = Residency.PARKING if park else Residency.RESTORING
        fixed, each = LEAVING_SECONDS if park else RETURNING_SECONDS
        self.ordered_at = self.machine.now
        self.arrives_at = self.machine.now + fixed + each * self.footprint / GIB

    def _move(self):
        """A restore takes its room a tick after the order, so that others may get there first."""
        if self.place == Residency.RESTORING and not self.has_claimed and self.machine.now > self.ordered_at:
            self.has_claimed = self.footprint <= self.gpu.free and not self.gpu.is_taken_from(self)
            if not self.has_claimed:
                self.place, self.arrives_at = Residency.RESTORE_FAILED, None
                self.machine.stranded.append(self)
        if self.arrives_at is not None and self.machine.now >= self.arrives_at:
            self.parks += self.place == Residency.PARKING
            self.place = Residency.PARKED if self.place == Residency.PARKING else Residency.RESIDENT
            self.arrives_at, self.has_claimed = None, False

    def advance(self):
        if self.void_to is not None and self.machine.now > self.ordered_at:
            self.place, self.arrives_at, self.void_to = self.void_to, None, None
        if not self.alive or self.is_stopped:
            return
        self._move()
        # A pool's lock is held while its thread asks, so its cache cannot be emptied until it is answered.
        if self.reclaiming and self.place != Residency.RESIDENT:
            self.reclaiming = False
        if self.reclaiming and not (self.request and self.request.kind == RequestKind.ASK):
            self.reclaimed, self.cache, self.reclaiming = (sum(self.cache), sum(self.blocks)), [], False
        next(self.life, None)

    def answer(self, answer):
        if self.knock and answer.slot == self.knock.slot:
            assert not answer.go
            self.knock = replace(self.knock, answered=True)
            return
        assert self.request and not self.request.answered and answer.question == self.request.question
        self.verdict, self.request = answer.go, replace(self.request, answered=True)

    def reading(self):
        worked, self.worked = self.worked, False
        holding = GpuUsage(self.bytes, self.peak, self.contexts, *self.reclaimed, self.noted_implicit)
        alive_at = self.stopped_at if self.is_stopped else self.machine.now
        return ProcessReading(
            key=self.pid,
            pid=self.pid,
            job=self.job,
            holdings={self.gpu.uuid: holding},
            requests=tuple(replace(each, alive_at=alive_at) for each in (self.request, self.knock) if each),
            residency=self.place,
            blockers=self.ties,
            park_reason=self.park_reason,
            alive=self.alive,
            worked=worked,
            reclaiming=self.reclaiming,
            is_ending=self.is_ending,
            ancestors=self.ancestors,
        )

    def stop(self):
        self.is_stopped, self.stopped_at = True, self.machine.now

    def die(self):
        self.life.close()
        self._exit()

    def _exit(self):
        self.blocks, self.cache, self.request = [], [], None
        self.implicit = self.ram_bytes = 0
        self.knock, self.is_working = None, False
        self.alive = False

    def _live(self, script):
        try:
            for name, *arguments in script:
                yield from getattr(self, f"_{name}")(*arguments) or ()
        except OutOfMemory:
            self.crashed = True
        self._exit()

    def _await(self, kind, size):
        self.questions += 1
        self.since = self.machine.now if self.since is None else self.since
        self.verdict = None
        self.request = Request(0, self.questions, kind, self.gpu.uuid, size, self.since, self.machine.now)
        while self.verdict is None:
            if self.place == Residency.RESTORE_FAILED:
                raise OutOfMemory
            yield
        return self.verdict

    def _pass_gate(self):
        try:
            while self.place != Residency.RESIDENT:
                if self.place == Residency.RESTORE_FAILED or (self.knock and self.knock.answered):
                    raise OutOfMemory
                if not self.knock:
                    self.questions += 1
                    now = self.machine.now
                    self.knock = Request(1, self.questions, RequestKind.RESTORE, self.gpu.uuid, 0, now, now)
                yield
        finally:
            self.knock = None

    def _call(self, size, cost, *, ask_first=False):
        try:
            yield from self._pass_gate()
            if ask_first or (size and self.machine.must_ask(self.gpu)):
                yield from self._await(RequestKind.ASK, size)
            yield from self._pass_gate()
            if cost > self.gpu.free:
                self.cache = []
            while cost > self.gpu.free:
                self.waited = True
                if not (yield from self._await(RequestKind.FAILED, size)):
                    self.refused.append(cost)
                    self.machine.note_refusal(self, cost)
                    raise OutOfMemory
                yield from self._pass_gate()
            self.worked = True
        finally:
            self.request = self.since = None

    def _context(self):
        yield from self._call(0, self.machine.context_bytes, ask_first=True)
        self.implicit += self.machine.context_bytes
        self.contexts, self.entered_at = 1, self.machine.now
        yield from self._await(RequestKind.REPORT, 0)
        self.request = self.since = None

    def _launch(self, size):
        yield from self._call(0, size)
        self.implicit += size

    def _take(self, size):
        yield from self._pass_gate()
        if size in self.cache:
            self.cache.remove(size)
        else:
            yield from self._call(size, size)
        self.blocks.append(size)
        self.peak = max(self.peak, self.bytes)

    def _probe(self, size):
        try:
            yield from self._take(size)
        except OutOfMemory:
            return

    def _drop(self, count):
        self.cache += [self.blocks.pop() for _ in range(count)]

    def _free(self, count):
        yield from self._pass_gate()
        del self.blocks[-count:]

    def _tie(self, bit):
        yield from self._pass_gate()
        self.ties |= bit

    def _flush(self):
        yield from self._pass_gate()
        self.cache = []

    def _ending(self):
        self.is_ending = True

    def _ram(self, size):
        self.ram_bytes = size

    def _sleep(self, seconds):
        until = self.machine.now + seconds
        while self.machine.now < until:
            yield

    def _work(self, seconds):
        while seconds > 1e-9:
            self.is_working = False
            yield from self._pass_gate()
            began, self.worked, self.is_working = self.machine.now, True, True
            yield
            seconds -= min(self.machine.now - began, self.machine.tick) * self.gpu.pace
        self.is_working = False

    def _compute(self, seconds, cores):
        self.cores = cores
        yield from self._sleep(seconds)
        self.cores = 0.0

    def _inside(self, script, options):
        yield from self._block_on(self.machine.submit(script, parent=self.job, **options), lambda: False)

    def _join(self, position):
        self.sibling = self.machine.runs[self.job].processes[position]
        while self.sibling.alive:
            yield
        self.sibling = None

    def _send(self):
        run = self.machine.runs[self.job]
        run.unread += 1
        yield from self._block_on(run.reader, lambda: not run.unread)

    def _receive(self):
        writer = self.machine.runs[self.job].writer
        yield from self._block_on(writer, lambda: writer.unread)
        writer.unread = 0

    def _block_on(self, run, is_over):
        self.blocked_on = run
        while run.outcome is None and not is_over():
            yield
        self.blocked_on = None
