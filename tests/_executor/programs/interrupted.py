"""Signals itself at a random step of each call, catches what the handler raises, and goes on."""

import faulthandler
import itertools
import random
import signal
import sys

import numpy

import elbowroom


def bump(values):
    values += 1


def interrupt_at(step, attempt):
    """Whether it took that many. Python runs handlers as a function begins, and as a built-in one returns."""
    steps, sent = itertools.count(), []

    def profile(frame, event, _):
        is_internal = frame.f_globals.get("__name__", "").startswith("elbowroom")
        is_finalizer = frame.f_code.co_name == "__del__"  # Python drops what is raised there
        if event in ("call", "c_return") and is_internal and not is_finalizer and next(steps) == step:
            sent.append(step)
            signal.raise_signal(number)

    try:
        sys.setprofile(profile)
        kept.append(attempt())
        sys.setprofile(None)
    except KeyboardInterrupt:
        return True
    assert not sent, "a signal was lost"
    return False


faulthandler.dump_traceback_later(120, exit=True)
number, rng, kept = getattr(signal, sys.argv[1]), random.Random(0), []
signal.signal(number, signal.default_int_handler)
ex = elbowroom.Executor(device="cpu", memory="64K")
ones = numpy.ones(2048)
handles, count = [ex.put(ones) for _ in range(8)], 0
attempts = [
    lambda: ex.submit(bump, handle.write),
    lambda: ex.submit(bump, handle.reduce()),
    lambda: ex.map(bump, [handle.write]),
    lambda: ex.submit(int),
    lambda: ex.put(ones),
    lambda: handle.to("cpu"),
    lambda: (ex.submit(bump, handle.write), handle.get()),
    lambda: handle.snapshot(),
    lambda: spare.free(),
    ex.stats,
]
for attempt, most in itertools.product(attempts, [20, 60, 300] * 12):
    handle, spare = rng.choice(handles), ex.put(ones)
    before = handle.get()[0]
    count += interrupt_at(rng.randrange(most), attempt)
    ex.submit(bump, handle.write).result()
    assert set(handle.get() - before) in ({1}, {2})
    kept.clear()
ex.shutdown()
print(count, ex.stats()["queued"], ex.stats()["failed"])
