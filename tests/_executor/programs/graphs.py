"""Random programs on handles, under random budgets and failures, checked against running them in order."""

import random
import time

import numpy

import elbowroom

LENGTH = 1024  # of the longest array
PRIME = 1_000_003


def scramble(total, part):
    """It does not commute, so it shows the order of the merges."""
    return (3 * total + part) % PRIME


REDUCTIONS = [
    ("sum", None, numpy.add, 0),
    ("min", None, numpy.minimum, 2**63 - 1),
    ("max", None, numpy.maximum, -(2**63)),
    (scramble, 0, scramble, 0),
]


class OnTheHost:
    """How a task gets at its arrays."""

    devices = ("cpu",)

    def view(self, array):
        return array

    def source(self, values, rng):
        return values


class Step:
    def __init__(self, rng, number, place):
        self.number, self.place = number, place
        self.shortages = rng.choice([0] * 8 + [1, 2])
        self.is_faulty = rng.random() < 0.02
        self.pause = rng.choice([0, 0, 0, 0.001])

    def __call__(self, reads, writes, parts):
        arrays = ([self.place.view(each) for each in group] for group in (reads, writes, parts))
        value = self.compute(*arrays)
        time.sleep(self.pause)
        if self.shortages:  # after it has written, as is most awkward
            self.shortages -= 1
            raise MemoryError
        if self.is_faulty:
            raise ArithmeticError(self.number)
        return value

    def compute(self, reads, writes, parts):
        value = (self.number + sum(int(each.sum()) for each in reads)) % PRIME
        for each in writes:
            each[:] = (7 * each + value + numpy.arange(len(each))) % PRIME
        for each in parts:
            each[::2] = value
        return value


def check(seed, make, place):
    rng = random.Random(seed)
    ex = make(rng.randint(1, 6), memory=8 * LENGTH * rng.choice([5, 6, 9, 100]))
    model, caused_by_failure, expected, results = {}, set(), [], []

    short = set()  # totals that lack a failed reducer's part

    def create():
        values = numpy.array([rng.randrange(PRIME)] * rng.randint(1, LENGTH), "i8")
        model[ex.put(place.source(values, rng), group=rng.choice([None, None, "a", "b"]))] = values

    def compare(handle):
        try:
            assert numpy.array_equal(place.view(handle.get()), model[handle]), seed
            assert handle not in caused_by_failure | short, seed
        except RuntimeError as error:
            assert handle in caused_by_failure | short and isinstance(error.__cause__, ArithmeticError), (
                seed,
                error,
            )
        if handle in short - caused_by_failure:
            assert numpy.array_equal(place.view(handle.get(partial=True)), model[handle]), seed

    def submit(number):
        step, chosen = Step(rng, number, place), rng.sample(list(model), 5)
        reads, writes = chosen[: rng.randint(0, 2)], chosen[2 : rng.randint(2, 4)]
        sums = [(each, *rng.choice(REDUCTIONS)) for each in chosen[4 : rng.randint(4, 5)]]
        accesses = [each.read for each in reads], [each.write for each in writes]
        submitter = ex.options(memory=rng.choice([None, 0, 8 * LENGTH]), retry=True)
        results.append(submitter.submit(step, *accesses, [each.reduce(*how[:2]) for each, *how in sums]))
        if not (caused_by_failure | short).isdisjoint(reads + writes):
            caused_by_failure.update(writes, [each[0] for each in sums])
            return RuntimeError
        if step.is_faulty:
            caused_by_failure.update(writes)
            short.update(each[0] for each in sums)
            return ArithmeticError
        parts = [numpy.full_like(model[each[0]], each[4]) for each in sums]
        value = step.compute([model[each] for each in reads], [model[each] for each in writes], parts)
        for (handle, _, _, merge, _), part in zip(sums, parts, strict=True):
            model[handle] = merge(model[handle], part)
        return value

    for number in range(80):
        while len(model) < 10:
            create()
        handle, choice = rng.choice(list(model)), rng.random()
        if choice < 0.1:
            del model[handle]
            short.discard(handle)
            handle.free() if choice < 0.05 else caused_by_failure.discard(handle)
        elif choice < 0.14:
            compare(handle)
        elif choice < 0.2:
            model[copy := handle.to(rng.choice(place.devices))] = model[handle].copy()
            caused_by_failure.update([copy] * (handle in caused_by_failure | short))
        else:
            expected.append(submit(number))
    assert [
        type(each.exception(30)) if each.exception(30) else each.result() for each in results
    ] == expected, seed
    for handle in model:
        compare(handle)
    ex.shutdown()
    for handle in (*model, *caused_by_failure):
        handle.free()
    copy = handle = None
    held = {name: count for name, count in ex.stats().items() if count}
    assert held.keys().isdisjoint(
        ["reserved_bytes", "resident_bytes", "pinned_bytes", "pageable_bytes", "disk_bytes"]
    ), held
    return held


def check_on_all_devices(place):
    """Runs several programs with little host memory to spill to, and returns the tiers that they used."""
    used = set()

    def make(*positional, **named):
        ex = elbowroom.Executor(*positional, device="all", **named)
        spill = ex._frontend.engine.spill
        spill.pinned.limit_bytes = spill.pageable.limit_bytes = 20_000
        for name in ("pinned", "pageable", "disk"):
            tier = getattr(spill, name)
            tier.move = lambda *a, name=name, move=tier.move, **k: used.add(name) or move(*a, **k)
        return ex

    for seed in range(8):
        check(seed, make, place)
    return used
