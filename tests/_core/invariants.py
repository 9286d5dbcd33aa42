"""What has to hold at every step of the seeded simulation, judged by the fake machine's own figures."""

from collections import Counter

from _core.machine import Machine

from elbowroom._core.queue.pending import PendingQueue
from elbowroom._model.actions import Answer, Learn, Park, Restart, Restore
from elbowroom._model.events import Observed
from elbowroom._model.readings import ParkReason, Residency

RAM_RESERVE = 0.05
DIAGNOSES = ("is in a deadlock", "needs memory whose holder waits for it", "has no room beside a service")


class Checked(Machine):
    """Checks each action before it is carried out, and the machine after every step of the core."""

    is_verbose = False

    def __init__(self, *sizes, **options):
        self.room_since = {}  # for each process whose overflow could all move back
        super().__init__(*sizes, **options)

    def restart_governor(self):
        self.room_since = {}
        super().restart_governor()

    def _check(self, action, process):
        if self.is_verbose:
            print(f"{self.now - 1000:7.2f} {action}")
        match action:
            case Answer(go=False, falls_back=False):
                self._check_failure(process)
            case Restart():
                waiters = [each for each in self.runs[action.job].processes if each.cost or each.knock]
                assert not all(map(self._could_overflow, waiters)), "it was restarted while host RAM lasted"
            case Answer(go=True):
                assert process.place == Residency.RESIDENT or not process.request.bytes
                if action.may_overflow:
                    self._check_overflow(process)
            case Restore():
                self._note_intrusion(process)
                if action.overflow_bytes:
                    self._check_overflow(process)
            case Park():
                assert not self.runs[process.job].spec.no_park
                self._check_displacement(process)
            case Learn():
                assert action.footprint.ram_bytes == 0, "its GPU memory was counted as its RAM"

    def _check_displacement(self, process):
        """Only an urgent job stops another that is urgent and at work, or one with --idle-after never."""
        known, run = self.state.processes[process.pid], self.runs[process.job]
        if known.park_reason != ParkReason.DISPLACED or process.place != Residency.RESIDENT:
            return
        assert not self._root(run.id).spec.alone
        if run.spec.urgent or run.spec.idle_after is None:
            assert any(self._root(each).spec.urgent for each in known.turns.parked_for), "it had to give way"

    def _note_intrusion(self, process):
        """Those parked for a job with --alone join it only if a call has needed what they left."""
        others = [each for each in self.processes if each.gpu is process.gpu]
        if self.state.processes[process.pid].may_intrude and any(each.waited for each in others):
            for other in others:
                self._root(other.job).may_meet.append(self._root(process.job))

    @property
    def spare_ram(self):
        return self._host().available_bytes - self.ram * RAM_RESERVE

    def _displays(self, process):
        return sum(each.bytes for each in process.gpu.outsiders if each.display)

    def _fits_alone(self, process):
        allowed = self.runs[process.job].spec.overflow_bytes
        return process.footprint + (process.cost or 0) + self._displays(process) <= process.gpu.size + allowed

    def _lacks(self, process):
        return process.swapped + (process.cost or 0) - process.gpu.free

    def _could_overflow(self, process):
        gpu, request = process.gpu, process.request
        is_movable = not process.cost or request.is_movable
        if not is_movable and (process.ties or self._lacks(process) > process.movable + process.swapped):
            return False
        most_ram = self._lacks(process) if is_movable else max(self._lacks(process), request.bytes)
        return self.maps_host_ram and most_ram + 2 * gpu.block <= self.spare_ram

    def _parkable_bytes(self, waiter):
        """Return what parking could take from the other waiters on its GPU."""
        return sum(
            other.movable
            for other in waiter.gpu.processes
            if other is not waiter and (other.cost or other.knock) and not (other.ties or other.is_stopped)
            if not (other.is_linked and other.job == waiter.job) and not self._is_backing_off(other)
        )

    def _is_backing_off(self, process):
        return self.state.processes[process.pid].refusals > 0

    def _check_failure(self, process):
        if not self._fits_alone(process):
            return
        assert not self._could_overflow(process), "a call that fits alone was failed while host RAM lasted"
        lacks = self._lacks(process)
        is_ram_enough = lacks + 2 * process.gpu.block <= self.spare_ram
        assert not (is_ram_enough and lacks <= self._parkable_bytes(process)), "parking would have served it"
        run = self.runs[process.job]
        run.may_fail = True
        run.has_outgrown |= (
            process.footprint + (process.cost or 0) + self._displays(process) > process.gpu.size
        )

    def _check_overflow(self, process):
        if process.place == Residency.RESIDENT and self.nvml == "plain":
            assert self._fits_alone(process), "a call that would fail alone was served from host RAM"
        assert not self._parkable_bytes(process), "it overflows although others could be parked"

    def _feed(self, event):
        actions = super()._feed(event)
        if isinstance(event, Observed):
            self._check_memory()
            jobs = self.state.running.values()
            parked = {job.id for job in jobs if job.is_parked}
            assert all(parked.isdisjoint(job.gives_way_to) for job in jobs), "it gives way to a parked job"
        assert all(gpu.free >= 0 for gpu in self.gpus)
        is_any_alone = any(self._root(process.job).spec.alone for process in self.processes)
        for gpu in self.gpus if is_any_alone else ():
            roots = {self._root(process.job) for process in gpu.processes if not self._is_aside(process)}
            for run in (run for run in roots if run.spec.alone):
                assert roots <= {run, *run.may_meet}, "a job is not alone"
        state = self.state
        assert not state.queue.keys() & state.running.keys()
        assert not any(job.id in state.pending for job in state.jobs)
        # A higher priority or a restart may join a full window.
        ordinary = (
            job for job in state.queue.values() if not (job.spec.priority or self.runs[job.id].restarts)
        )
        if len(state.queue) > self.window:
            lanes = Counter(job.spec.batch for job in ordinary if job.spec.batch)
            assert max(lanes.values(), default=0) <= self.window, "a batch has too many jobs in the queue"
        return actions

    def _is_aside(self, process):
        """Return whether it is parked as far as it can be, which leaves the GPU to a job with --alone."""
        return not process.movable and Residency.PARKED in (process.place, process.order and process.was_at)

    def _check_memory(self):
        in_host_ram = sum(process.host_bytes for process in self.processes)
        assert in_host_ram <= self.ram * (1 - RAM_RESERVE) + 1, "GPU memory took the host's reserve of RAM"
        for process in self.processes:
            assert process.place != Residency.RESIDENT or not process.swapped, "it runs without its data"
            if process.overflow:
                assert any("in place of memory" in text for text in self.runs[process.job].told), (
                    "unannounced"
                )
            self._check_promotion(process)
            known = self.state.processes.get(process.pid)
            if known and process.alive and self.nvml == "plain" and not (process.order or self.early_gpus):
                assert known.held(process.gpu.uuid) == process.held

    def _check_promotion(self, process):
        """Overflow moves back once there has been room for it, and nobody else who might need that room."""
        gpu = process.gpu
        if (
            not process.overflow
            or process.overflow > gpu.free
            or process.is_stopped
            or process.place != Residency.RESIDENT
            or any(each.request or each.knock or each.order for each in self.processes if each.gpu is gpu)
            or any(each.bytes and not each.display for each in gpu.outsiders)
            or self.state.gpus[gpu.uuid].blocked
        ):
            self.room_since.pop(process, None)
            return
        waited = self.now - self.room_since.setdefault(process, self.now)
        # The governor cannot see that a process which ignored its orders has been continued.
        backoff = 4**process.promotions * 2**process.ignored_promotions
        assert waited <= min(60, backoff) + 3, "its overflow did not move back"

    def _start(self, run, uuids):
        """A stage of a pipeline may join jobs that have long been waiting, perhaps for that pipeline."""
        super()._start(run, uuids)
        assert all(self.runs[each].outcome == "finished" for each in run.spec.after), "it ignored --after"
        mates = (each for each in self.unended if run.spec.batch and each.spec.batch == run.spec.batch)
        assert all(each.spec.stage >= run.spec.stage for each in mates), "it ignored a `wait`"
        for process in self.processes if run.reader or run.writer else ():
            if any(each and self.now - each.since >= 30 for each in (process.request, process.knock)):
                run.may_meet.append(self._root(process.job))
                self._root(process.job).may_meet.append(run)

    def _root(self, number):
        run = self.runs[number]
        return self._root(run.spec.parent) if run.spec.parent else run


def check_the_end(machine):
    for run in machine.runs.values():
        if run.outcome == "failed":
            assert run.may_fail, f"job {run.id} fits alone, and failed: {run.told}"
            is_diagnosed = any(words in text for words in DIAGNOSES for text in run.told)
            assert is_diagnosed or run.has_outgrown, run.told
        elif run.outcome == "given up":
            assert "is a service, and leaves it no room" in run.told[-1]
        else:
            assert run.outcome in ("finished", "cancelled")
        if any(machine.runs[each].outcome != "finished" for each in run.spec.after):
            assert (run.outcome, run.started_at) == ("cancelled", None)
    steps = sum(len(script) for run in machine.runs.values() for script in run.scripts)
    moves = sum(each.parks + each.promotions for run in machine.runs.values() for each in run.processes)
    assert moves <= steps, "it thrashes"
    machine.observe()
    assert not (machine.state.processes or machine.state.retries or machine.state.deadlock)
    assert vars(machine.state.pending) == vars(PendingQueue(machine.window)), "the pending queue leaks"
    assert not any(gpu.blocked for gpu in machine.state.gpus.values())
