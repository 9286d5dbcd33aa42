"""A fake machine with a virtual clock, governed by the real `step`."""

from dataclasses import dataclass, field
from itertools import count, pairwise

from _core.programs import Process

from elbowroom._base.sizes import GIB, MIB
from elbowroom._core import host_copies, overcommit, turns
from elbowroom._core.pressure import fallback, waiters
from elbowroom._core.queue import validate
from elbowroom._core.queue.pending import WINDOW, PendingQueue
from elbowroom._core.state import State
from elbowroom._core.step import step
from elbowroom._model.actions import (
    Answer,
    DependencyFailed,
    Enqueued,
    GiveUp,
    Learn,
    Notify,
    Park,
    Promote,
    Reclaim,
    Restart,
    Restore,
    Start,
)
from elbowroom._model.events import (
    Adopted,
    Ended,
    HistoryLoaded,
    LaunchFailed,
    Observed,
    RefillAsked,
    Restarted,
    Submitted,
)
from elbowroom._model.readings import Dependency, GpuReading, HostReading, NvmlProcess, TreeUse
from elbowroom._model.spec import Footprint, Spec

CONTEXT_BYTES = 256 * MIB
OTHER_NAMESPACE = 1_000_000
NO_USE = TreeUse(0, 0.0)
SKEWED_SHARE = 0.3  # of the observations, on a machine that has `skew`
MOST_ROUNDS = 200  # of questions and answers in one tick
NVML_VIEWS = {
    "plain": list,
    "other namespace": lambda true: [NvmlProcess(e.pid + OTHER_NAMESPACE, e.bytes, e.display) for e in true],
    "no sizes": lambda true: [NvmlProcess(e.pid, None, e.display, e.user, e.mine, e.job) for e in true],
    "hidden": lambda true: [],
}


@dataclass
class Outsider:
    pid: int
    bytes: int
    user: str
    display: bool
    is_busy: bool = False
    awaits: "Run | None" = None  # as a script that has started it


@dataclass
class Gpu:
    machine: "Machine" = field(repr=False)
    index: int
    size: int
    mode: str
    outsiders: list = field(default_factory=list)

    @property
    def uuid(self):
        return f"GPU-{self.index}"

    @property
    def block(self):
        return min(512 * MIB, self.size // 32)

    @property
    def processes(self):
        return [process for process in self.machine.processes if process.gpu is self and process.implicit]

    @property
    def free(self):
        return self.size - sum([each.held for each in self.processes] + [e.bytes for e in self.outsiders])

    @property
    def pace(self):
        """Processes take turns at the GPU, and each could keep it busy for `machine.load` of the time."""
        return 1 / max(1, self.machine.load * sum(process.is_working for process in self.processes))

    def is_taken_from(self, process):
        others = [*self.processes, *(each for each in self.outsiders if each.bytes)]
        return self.mode == "exclusive" and any(other is not process for other in others)

    def reading(self):
        processes, there = self.processes, [each for each in self.outsiders if each.bytes]
        listed = [NvmlProcess(e.pid, e.bytes, e.display, e.user, mine=e.user == "me") for e in there]
        listed += [NvmlProcess(each.pid, each.held, user="me", mine=True, job=each.job) for each in processes]
        used, memory = min(self.size, sum([each.bytes for each in listed])), self.machine.memory
        listed, free = NVML_VIEWS[self.machine.nvml](listed), self.size - used
        if memory == "host":
            free = max(0, free - self.machine.outside_ram - sum(each.ram_bytes for each in processes))
            used = sum(each.bytes or 0 for each in listed)
        is_busy = any(each.is_busy for each in there) or any(each.is_working for each in processes)
        return GpuReading(
            *(self.uuid, self.index, "Fake", self.size, used, free, self.mode, tuple(listed)),
            busy_percent=90 * is_busy,
            has_display=any(each.display for each in there) or memory == "paged",
            memory=memory,
            maps_host_ram=self.machine.maps_host_ram,
        )


@dataclass(eq=False)
class Run:
    """What happened to one job."""

    id: int
    spec: Spec
    scripts: tuple
    processes: list = field(default_factory=list)
    gpus: tuple = ()  # indices
    started_at: float | None = None
    ended_at: float | None = None
    outcome: str | None = None
    told: list = field(default_factory=list)
    restarts: int = 0
    failing_attempts: int = 0  # each of which is retried
    may_fail: bool = False
    has_outgrown: bool = False  # the GPU, and host RAM could not serve its --overflow
    reader: "Run | None" = field(default=None, repr=False)  # of its output
    writer: "Run | None" = field(default=None, repr=False)
    may_meet: list = field(default_factory=list, repr=False)  # on its GPU, although it has --alone
    unread: int = 0  # messages that it has sent

    @property
    def entered_at(self):
        return self.processes[0].entered_at

    @property
    def parks(self):
        return sum(process.parks for process in self.processes)

    @property
    def most_swapped(self):
        return sum(process.most_swapped for process in self.processes)

    @property
    def most_overflow(self):
        return sum(process.most_overflow for process in self.processes)

    @property
    def waited(self):
        """Whether the driver ever turned one of its calls down."""
        return any(process.waited for process in self.processes)


@dataclass
class Refused:
    run: Run
    fits_alone: bool
    explained: bool
    could_be_served: bool  # once every process that was not itself waiting had ended


class Machine:
    stopped = frozenset()  # the jobs whose commands are
    foreign_needs = ()
    shows_sleepers = True  # whether the kernel says what a process is blocked in
    failing_launches = 0  # of the next detached jobs' supervisors
    launches_resume_at = 0.0
    is_precise = False  # the clock stops whenever a move, a sleep or some work ends, as well as at each tick
    has_threads = False  # so every failed call has a fallback, which comes to nothing
    skew = None  # a source of chance, by which some observations are not of one moment
    early_gpus = None  # during such a one
    rescue_seconds = 0.0  # for which a failed call empties its own caches

    def __init__(
        self,
        *sizes,
        mode="shared",
        nvml="plain",
        capacity=None,
        ram=256 * GIB,
        cores=64,
        tick=0.25,
        parking=False,
        maps_host_ram=True,
        load=0.0,
        window=WINDOW,
        memory="own",
    ):
        self.memory = memory
        self.gpus = [Gpu(self, index, size, mode) for index, size in enumerate(sizes)]
        self.nvml, self.ram, self.cores, self.tick = nvml, ram, cores, tick
        self.parking, self.maps_host_ram, self.load = parking, parking and maps_host_ram, load
        self.context_bytes = CONTEXT_BYTES
        self.outside_ram, self.outside_cores = 0, 0.0
        self.window = window
        self.state = State(capacity, pending=PendingQueue(window))
        self.now = self.made_at = 1000.0
        self.processes, self.runs, self.live, self.actions, self.refusals = [], {}, {}, [], []
        self.history = {}
        self.pids = count(100)
        self.observe()

    def outsider(self, size, gpu=0, user="me", display=False, busy=False):
        self.gpus[gpu].outsiders.append(Outsider(next(self.pids), int(size), user, display, busy))
        self.observe()
        return self.gpus[gpu].outsiders[-1]

    def remember(self, command, vram=0, *, family=None, ram=0, gpus=1, seconds=0.0):
        """Record a finished run."""
        footprint = Footprint(int(vram), int(ram), True, gpu_seconds=seconds)
        for key in (f"{gpus}:command:{command}", f"{gpus}:family:{family or command}"):
            self.history[key] = (*self.history.get(key, ()), footprint)

    def submit(self, *scripts, command=None, family=None, vram=0, devices=None, gpus=None, **options):
        """Queue a job that has one process for each script."""
        number = len(self.runs) + 1
        command = command or f"program{number}"
        options["idle_after_is_given"] = "idle_after" in options
        asked = Spec(
            command, command, exact_key=command, family_key=family or command, vram_bytes=int(vram), **options
        )
        order = [gpu.uuid for gpu in self.gpus]
        spec = validate.resolve(
            self.state, asked, cuda_order=order, variable=None, devices=devices, num_gpus=gpus, ram_fraction=0
        )
        self.runs[number] = Run(number, spec, scripts)
        self._submit(self.runs[number])
        self._feed(RefillAsked(with_detached=self.now >= self.launches_resume_at))
        return self.runs[number]

    def _submit(self, run):
        earlier = [self.runs[number] for number in run.spec.after]
        self._feed(
            Submitted(
                self.now, run.id, run.spec, {each.id: "job" for each in earlier if each.ended_at is None}
            )
        )
        if any(each.ended_at is not None and each.outcome != "finished" for each in earlier):
            self.cancel(run)

    def _end(self, run, outcome):
        run.outcome, run.ended_at = outcome, self.now
        self._feed(Ended(self.now, run.id, "failed" if outcome == "given up" else outcome))

    def pipeline(self, *stages):
        """Queue jobs, each a script and its options, whose `SEND` is met by the next one's `RECEIVE`."""
        runs = [self.submit(script, **options) for script, options in stages]
        for writer, reader in pairwise(runs):
            writer.reader, reader.writer = reader, writer
        return runs

    def _dependencies(self):
        found = {
            Dependency(each.job, each.blocked_on.id, self.shows_sleepers)
            for each in self.processes
            if each.alive and each.blocked_on
        }
        found |= {
            Dependency(None, each.awaits.id, True, each.pid)
            for gpu in self.gpus
            for each in gpu.outsiders
            if each.awaits
        }
        found |= {
            Dependency(None, each.job, True, each.pid, each.sibling.pid)
            for each in self.processes
            if each.alive and each.sibling and (each.sibling.request or each.sibling.knock)
        }
        return frozenset(found)

    def _load_history(self, spec):
        keys = self.history.keys() & {spec.exact_key, spec.family_key}
        self._feed(HistoryLoaded({key: self.history[key] for key in keys}))

    def restart_governor(self):
        """The new one has only what is in the store and in the shared pages."""
        old, self.state = self.state, State(self.state.capacity_bytes, pending=PendingQueue(self.window))
        for run in self.unended:
            if job := old.running.get(run.id):
                self._feed(Adopted(self.now, job.id, job.spec, job.gpus, job.peak_bytes))
                self._load_history(job.spec)
            else:
                self._submit(run)
        self.observe()

    @property
    def unended(self):
        return [run for run in self.runs.values() if run.ended_at is None]

    def cancel(self, run):
        run.outcome = "cancelled"
        for process in run.processes:
            process.die()
        for child in [each for each in self.runs.values() if each.spec.parent == run.id and not each.outcome]:
            self.cancel(child)
        if run.started_at is None:
            self._end(run, "cancelled")

    def ask(self, event):
        self._feed(event)

    def job(self, run):
        return self.state.job(run.id)

    def must_ask(self, process):
        gpu, known = self.state.gpus[process.gpu.uuid], self.state.processes.get(process.pid)
        return waiters.must_ask(known, gpu) if known else gpu.blocked

    def allowance(self, process):
        known = self.state.processes.get(process.pid)
        return known and overcommit.allowance(known, self.state.gpus[process.gpu.uuid])

    def note_refusal(self, process, cost):
        gpu, run = process.gpu, self.runs[process.job]
        fixed = sum(outsider.bytes for outsider in gpu.outsiders if outsider.display)
        to_come = sum(other.held for other in gpu.processes if not self._is_stalled(other))
        to_come += sum(outsider.bytes for outsider in gpu.outsiders if not outsider.display)
        self.refusals.append(
            Refused(
                run,
                fits_alone=process.footprint + cost + fixed <= gpu.size,
                explained=any("fails as out of memory" in text for text in run.told),
                could_be_served=cost <= gpu.free + to_come,
            )
        )

    def _is_stalled(self, process):
        return bool(process.request) or any(
            process.pid in other.ancestors for other in self.processes if other.request
        )

    def run(self, seconds):
        until = self.now + seconds
        self._settle()
        while self.now < until:
            self.now = (
                min(self.now + self.tick, *self._due_times()) if self.is_precise else self.now + self.tick
            )
            self._settle()

    def _due_times(self):
        times = [each.arrives_at for each in self.processes if each.order]
        times += [turns.next_rest_at(self.state) + 1e-6, *(each.due_at for each in self.processes)]
        return [each for each in times if each > self.now]

    def finish(self, within=600, *, services_end=False):
        """Run until every job has ended, but for services that never do. Returns the others' outcomes."""
        until = self.now + within
        while any(services_end or not (run.spec.service and run.id in self.live) for run in self.unended):
            assert self.now < until, {
                n: (job.state, job.reason) for n in self.runs if (job := self.state.job(n))
            }
            self.run(self.tick)
        return [run.outcome for run in self.runs.values() if not run.spec.service]

    def _settle(self):
        for _ in range(MOST_ROUNDS):
            if (
                self.skew
                and self.skew.random() < SKEWED_SHARE
                and not any(each.order for each in self.processes)
            ):
                self._advance_while_observed()
            for process in self.processes:
                process.advance()
            if not self.observe():
                return
        raise AssertionError("the core and the processes keep each other spinning")

    def _advance_while_observed(self):
        """Let the processes go on between the reading of NVML and that of their shared pages."""
        self.early_gpus = [gpu.reading() for gpu in self.gpus]
        before = {each: (each.bytes, each.contexts) for each in self.processes}
        for process in self.processes:
            process.advance()
        self.observe({each for each, held in before.items() if held != (each.bytes, each.contexts)})
        self.early_gpus = None

    def observe(self, unsteady=()):
        """Show the core the machine once. Returns whether that changed anything."""
        self._feed(RefillAsked(with_detached=self.now >= self.launches_resume_at))
        seen = Observed(
            self.now,
            tuple(self.early_gpus or (gpu.reading() for gpu in self.gpus)),
            tuple(each.reading(steady=each not in unsteady) for each in self.processes if each.questions),
            self._host(),
            self.stopped,
            dict(self.foreign_needs),
            self._dependencies(),
        )
        self.processes = [process for process in self.processes if process.alive]
        actions = self._feed(seen)
        keepers = host_copies.keepers(self.state)
        for process in self.processes:
            if known := self.state.processes.get(process.pid):
                process.park_reason, process.wanted_copy = known.park_reason, keepers.get(known)
                gpu = self.state.gpus[process.gpu.uuid]
                process.overflow_limit = fallback.limit(self.state, known, gpu)
                process.overflow_room = fallback.most_overflow(self.state, known, gpu)
        ended = [run for run in self.live.values() if not any(each.alive for each in run.processes)]
        for run in ended:
            crashed = any(process.crashed for process in run.processes)
            if run.failing_attempts and not run.outcome:
                run.failing_attempts -= 1
                self._run_again(run, alone=False)
                continue
            del self.live[run.id]
            self._end(run, run.outcome or ("failed" if crashed else "finished"))
        return bool(actions or ended)

    def _host(self):
        trees, available, busy = {}, self.ram - self.outside_ram, self.outside_cores
        for process in self.processes:
            number, host_bytes = process.job, process.host_bytes
            available, busy = available - host_bytes, busy + process.cores
            while number is not None:
                use = trees.get(number, NO_USE)
                trees[number] = TreeUse(use.ram_bytes + host_bytes, use.cores + process.cores)
                number = self.runs[number].spec.parent
        assert available >= 0, "the host ran out of RAM"
        return HostReading(self.ram, available, self.cores, min(busy, self.cores), trees)

    def _feed(self, event):
        actions = step(self.state, event)
        self.actions += actions
        by_pid = {process.pid: process for process in self.processes} if actions else {}
        for action in actions:
            self._check(action, by_pid.get(getattr(action, "process", None)))
            match action:
                case Start() if self.failing_launches and self.runs[action.job].spec.ticket:
                    self.failing_launches, self.launches_resume_at = self.failing_launches - 1, self.now + 1
                    self._feed(LaunchFailed(self.now, action.job))
                case Start():
                    self._start(self.runs[action.job], action.gpus)
                case GiveUp():
                    self.runs[action.job].told.append(str(action.reason))
                    self._end(self.runs[action.job], "given up")
                case Enqueued():
                    self._load_history(self.state.queue[action.job].spec)
                case DependencyFailed():
                    self.cancel(self.runs[action.job])
                case Notify():
                    self.runs[action.job].told.append(str(action.reason))
                case Answer():
                    by_pid[action.process].answer(action)
                case Reclaim():
                    by_pid[action.process].reclaiming = True
                case Park() | Restore() | Promote():
                    by_pid[action.process].obey(action)
                case Restart():
                    self._run_again(self.runs[action.job])
                case Learn():
                    self.history[action.key] = (*self.history.get(action.key, ()), action.footprint)
        return actions

    def _check(self, action, process):
        """A subclass judges each action here, before it is carried out."""

    def _run_again(self, run, *, alone=True):
        for process in run.processes:
            process.die()
        run.processes, run.started_at, run.restarts = [], None, run.restarts + 1
        del self.live[run.id]
        self._feed(Restarted(self.now, run.id, alone))
        run.spec = self.state.queue[run.id].spec

    def _start(self, run, uuids):
        assert run.started_at is None and len(uuids) == run.spec.num_gpus
        assert set(uuids) <= set(run.spec.allowed)
        gpus = [gpu for uuid in uuids for gpu in self.gpus if gpu.uuid == uuid]
        run.started_at, run.gpus = self.now, tuple(gpu.index for gpu in gpus)
        parents = self.runs[run.spec.parent].processes if run.spec.parent else []
        ancestors = frozenset(pid for parent in parents for pid in (parent.pid, *parent.ancestors))
        for rank, script in enumerate(run.scripts):
            gpu = gpus[rank % len(gpus)] if gpus else None
            run.processes.append(Process(self, next(self.pids), run.id, gpu, script, ancestors))
        self.processes += run.processes
        self.live[run.id] = run


def most_at_once(runs, start="started_at"):
    spans = [(getattr(run, start), run.ended_at) for run in runs]
    return max(sum(begin <= moment < end for begin, end in spans) for moment, _ in spans)
