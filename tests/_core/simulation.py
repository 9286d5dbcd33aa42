"""The real core under random jobs, pipelines, stages, --after, outsiders, kills, stops and restarts.

make simulate                      100,000 seeds, on every core
make simulate SEEDS="--replay 41"  one seed, with all that the core decided
"""

import argparse
import multiprocessing
import random
import sys
import traceback
from collections import Counter

from _core.machine import Machine
from _core.programs import (
    CONTEXT,
    ENDING,
    RECEIVE,
    SEND,
    compute,
    drop,
    free,
    inside,
    join,
    launch,
    probe,
    sleep,
    take,
    tie,
    work,
)

from elbowroom._base.errors import UserError
from elbowroom._base.sizes import GIB, MIB
from elbowroom._core.queue.pending import WINDOW, PendingQueue
from elbowroom._model.actions import Answer
from elbowroom._model.events import ParkAsked, UnparkAsked
from elbowroom._model.readings import ParkBlocker, Residency

GPU = 16 * GIB
OWN_LIMIT = GPU - GIB  # so that each process fits alone, with its context and its code
LASTING_BYTES = 300 * MIB
PENDING_SHARE = 0.3  # of the seeds, which have a small window, stages and --after


class Checked(Machine):
    """Checks the invariants after every step of the core."""

    is_verbose = False

    def _feed(self, event):
        places = {process.pid: process for process in self.processes if process.place != Residency.RESIDENT}
        asked = {pid: process.request for pid, process in places.items()}
        actions = super()._feed(event)
        for action in actions:
            if self.is_verbose:
                print(f"{self.now - 1000:7.2f} {action}")
            if isinstance(action, Answer) and action.go and (request := asked.get(action.process)):
                assert request.bytes == 0, "a process that is not on its GPU was told to allocate"
        for gpu in self.gpus:
            assert gpu.free >= 0
            roots = {self._root(process.job) for process in gpu.processes}
            for run in (run for run in roots if run.spec.alone):
                assert roots <= {run, *run.may_meet}, "a job is not alone"
        state = self.state
        assert not state.queue.keys() & state.running.keys()
        assert not any(job.id in state.pending for job in state.jobs)
        # A higher priority or a restart may join a full window.
        ordinary = (
            job for job in state.queue.values() if not (job.spec.priority or self.runs[job.id].restarts)
        )
        lanes = Counter(job.spec.batch for job in ordinary if job.spec.batch)
        assert max(lanes.values(), default=0) <= self.window, "a batch has too many jobs in the queue"
        return actions

    def _start(self, run, uuids):
        """A stage of a pipeline may join jobs that have long been waiting, perhaps for that pipeline."""
        super()._start(run, uuids)
        assert all(self.runs[each].outcome == "finished" for each in run.spec.after), "it ignored --after"
        mates = (each for each in self.unended if run.spec.batch and each.spec.batch == run.spec.batch)
        assert all(each.spec.stage >= run.spec.stage for each in mates), "it ignored a `wait`"
        for process in self.processes if run.reader or run.writer else ():
            if process.request and self.now - process.request.since >= 30:
                run.may_meet.append(self._root(process.job))
                self._root(process.job).may_meet.append(run)

    def _root(self, number):
        run = self.runs[number]
        return self._root(run.spec.parent) if run.spec.parent else run


def random_script(rng, *, tied, lingers):
    script, held = [rng.choice([sleep, compute])(rng.uniform(0, 3)), CONTEXT], 0
    if tied:
        script.append(tie(rng.choice([ParkBlocker.MANAGED, ParkBlocker.NCCL, ParkBlocker.UNSUPPORTED])))
    for _ in range(rng.randint(1, 4)):
        size = min(rng.uniform(0.1, 7) * GIB, OWN_LIMIT - held)
        script += [take(size), work(rng.uniform(0, 2))]
        held += size
        match rng.randrange(8):
            case 0:
                script.append(rng.choice([free, drop])())
                held -= size
            case 1:
                script.append(launch(rng.uniform(1, 64) * MIB))
            case 2:
                script.append(probe(GPU))
            case 3:
                script += [sleep(rng.uniform(2, 12)), work(0.5)]
    if lingers and rng.random() < 0.5:  # an exit handler may be slow, or have more to do on the GPU
        script += [ENDING, sleep(rng.choice([1, 2, 8])), take(rng.choice([0, 0.5]) * (OWN_LIMIT - held) + 1)]
    return script


def submit(machine, rng, *, lingers):
    tied = rng.random() < 0.2
    count = 1 if tied else rng.choice([1, 1, 1, 2])
    scripts = [random_script(rng, tied=tied, lingers=lingers) for _ in range(count)]
    if not tied and rng.random() < 0.1:
        scripts = [[inside(script, idle_after=2.0)] for script in scripts]
    run = machine.submit(
        *scripts,
        family=rng.choice("ab"),
        vram=rng.choice([0, 0, MIB, MIB, MIB, 8 * GIB]),
        alone=rng.random() < 0.07,
        share=True,
        idle_after=rng.choice([None, 2.0, 2.0]),
        restartable=tied and rng.random() < 0.7,
        **rng.choice([{}, {"batch": 1, "batch_jobs": 4}, {"batch": 2}]),
    )
    run.may_fail = tied and not run.spec.restartable


def submit_pipeline(machine, rng):
    """Each stage fits alone. One may fail only if one of them cannot be parked."""
    count = rng.choice([2, 2, 3])
    stages = []
    for position in range(count):
        script = random_script(rng, tied=rng.random() < 0.15, lingers=False)
        steps = [RECEIVE] * (position > 0) + [SEND] * (position < count - 1)
        for _ in range(rng.randint(1, 2)):
            at = rng.randint(0, len(script))
            script[at:at] = steps
        options = {"vram": rng.choice([0, MIB, 12 * GIB]), "idle_after": rng.choice([None, 300.0])}
        stages.append((script, options | {"alone": rng.random() < 0.3, "share": True}))
    is_tied = any(step[0] == "tie" for script, _ in stages for step in script)
    runs = machine.pipeline(*stages)
    for run in runs:
        run.may_fail, run.may_meet = is_tied, list(runs)
    machine.shows_sleepers = is_tied or rng.random() < 0.8


def submit_joined_processes(machine, rng):
    """One process of a job holds memory until the other has ended."""
    tied = rng.random() < 0.2
    holder, other = (random_script(rng, tied=each, lingers=False) for each in (tied, False))
    holder.insert(rng.randint(2, len(holder)), join(1))
    machine.submit(holder, other, vram=MIB, share=True, idle_after=None).may_fail = tied


def submit_pending_jobs(machine, rng):
    """Detached jobs in stages and after others. One may be cancelled early, and supervisors may not start."""
    machine.failing_launches, stage = rng.choice([0, 0, 1, 3]), 0
    for _ in range(rng.randint(3, 7)):
        stage += rng.random() < 0.25
        earlier = [number for number, run in machine.runs.items() if not run.spec.parent]
        machine.submit(
            random_script(rng, tied=False, lingers=False),
            vram=rng.choice([0, MIB, 8 * GIB]),
            share=True,
            ticket="ticket",
            priority=rng.choice([0, 0, 0, 1]),
            after=tuple(rng.sample(earlier, min(len(earlier), rng.choice([0, 0, 1, 2])))),
            **rng.choice([{}, *[{"batch": 3, "stage": stage}] * 3]),
        )
    if rng.random() < 0.3 and (detached := [run for run in machine.unended if run.spec.ticket]):
        machine.cancel(rng.choice(detached))


def run_under_foreign_script(machine, rng):
    """A foreign process holds memory until a job that needs that memory has ended."""
    script = machine.outsider(9 * GIB)
    script.awaits = machine.submit([CONTEXT, take(9 * GIB)], vram=rng.choice([MIB, 10 * GIB]), devices=[0])
    script.awaits.may_fail = True
    machine.finish(within=120)
    script.bytes, script.awaits = 0, None


def add_lasting_outsider(machine, rng):
    """Add a display or an idle notebook that never leaves, and that every job has room beside."""
    if rng.random() < 0.5:
        machine.outsider(LASTING_BYTES, user="root", display=True)
        overflow = [CONTEXT, take(GIB), probe(GPU - GIB - LASTING_BYTES)]  # it would fit on an empty GPU
        machine.submit(overflow, vram=MIB, share=True, devices=[0])
    elif machine.nvml == "plain":
        notebook = machine.outsider(rng.uniform(0.1, 0.9) * machine.gpus[0].free, user="someone")
        notebook.bytes = LASTING_BYTES


def make_trouble(machine, rng, outsider):
    live = list(machine.live.values())
    match rng.randrange(12):
        case 0 | 1:
            outsider.bytes = rng.choice([0, int((outsider.bytes + machine.gpus[0].free) * rng.random())])
            if machine.nvml != "plain" and outsider.bytes < 3 * GIB:
                outsider.bytes = 0  # without NVML's help, so little cannot be told from our jobs' own code
            # Nothing can save a restore whose room is taken in the moment after it was ordered.
            for process in machine.processes:
                if process.place == Residency.RESTORING and not process.has_claimed:
                    process.was_robbed = True
        case 2 if live:
            machine.cancel(rng.choice(live))
        case 3 | 4:
            machine.restart_governor()
        case 5 if machine.processes:
            if (process := rng.choice(machine.processes)).place in (Residency.RESIDENT, Residency.PARKED):
                process.stop()
        case 6 if live:
            try:
                machine.ask(rng.choice([ParkAsked, ParkAsked, UnparkAsked])(rng.choice(live).id))
            except UserError as refusal:
                assert "park" in str(refusal)


def simulate(seed, *, lingers=True, has_extras=True, verbose=False):
    rng = random.Random(seed)
    nvml = rng.choice(["plain", "plain", "plain", "other namespace", "no sizes", "hidden"])
    pending = random.Random(f"{seed} pending")
    has_pending = has_extras and pending.random() < PENDING_SHARE
    gpus, window = [GPU] * rng.choice([1, 1, 1, 2]), 2 if has_pending else WINDOW
    machine = Checked(*gpus, nvml=nvml, cores=16, tick=0.5, parking=True, window=window)
    machine.is_verbose = verbose
    outsider = machine.outsider(0, user=rng.choice(["me", "someone"]), busy=True)
    extras = random.Random(f"{seed} extras")  # of its own, so that the rest of a seed stays as it is
    if has_extras and nvml == "plain" and extras.random() < 0.05:
        run_under_foreign_script(machine, extras)
    if has_extras and extras.random() < 0.15:
        submit_joined_processes(machine, extras)
    if has_extras and extras.random() < 0.3:
        add_lasting_outsider(machine, extras)
    if has_extras and extras.random() < 0.4:
        submit_pipeline(machine, extras)
    for _ in range(rng.randint(2, 6)):
        submit(machine, rng, lingers=lingers)
        machine.run(rng.choice([0, 0, 1]))
    if has_pending:
        submit_pending_jobs(machine, pending)
    for _ in range(rng.randint(0, 10)):
        make_trouble(machine, rng, outsider)
        machine.run(rng.choice([0.5, 1, 3]))

    outsider.bytes = 0
    for process in machine.processes:
        process.is_stopped = False
    for number in machine.live:
        machine.ask(UnparkAsked(number))
    machine.finish(within=1800)
    check_the_end(machine)
    return machine


def check_the_end(machine):
    assert all(process.was_robbed for process in machine.stranded), "we took a returning process's room"
    robbed = {process.job for process in machine.stranded}
    for run in machine.runs.values():
        if run.outcome == "failed" and run.id not in robbed:
            assert run.may_fail, f"job {run.id} fits alone, and failed: {run.told}"
            is_tied = any(step[0] == "tie" for script in run.scripts for step in script)
            words = "cannot be parked" if is_tied else "needs memory whose holder waits for it"
            assert any(words in text for text in run.told), run.told
        else:
            assert run.outcome in ("finished", "cancelled", "failed")
        if any(machine.runs[each].outcome != "finished" for each in run.spec.after):
            assert (run.outcome, run.started_at) == ("cancelled", None)
    steps = sum(len(script) for run in machine.runs.values() for script in run.scripts)
    assert sum(run.parks for run in machine.runs.values()) <= steps, "it thrashes"
    machine.observe()
    assert not (machine.state.processes or machine.state.retries or machine.state.deadlock)
    assert vars(machine.state.pending) == vars(PendingQueue(machine.window)), "the pending queue leaks"
    assert not any(gpu.blocked for gpu in machine.state.gpus.values())


def _attempt(seed):
    try:
        return seed, sum(run.parks for run in simulate(seed).runs.values()), None
    except Exception:
        return seed, 0, traceback.format_exc(limit=-1).strip().splitlines()[-1][:300]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("count", type=int, nargs="?", default=100_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--replay", type=int, metavar="SEED")
    options = parser.parse_args()
    if options.replay is not None:
        simulate(options.replay, verbose=True)
        return 0
    failures = parks = 0
    with multiprocessing.Pool() as pool:
        seeds = range(options.first, options.first + options.count)
        for seed, parked, failure in pool.imap_unordered(_attempt, seeds, chunksize=50):
            failures, parks = failures + bool(failure), parks + parked
            if failure:
                print(f"seed {seed}: {failure}", flush=True)
    print(f"{options.count - failures} of {options.count} seeds passed, with {parks} parks")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
