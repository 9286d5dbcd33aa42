"""`retry_on_oom` never runs again on an argument that the failed attempt changed or consumed."""

import array
import collections
import contextlib
import copy
import functools
import io
import queue
import random
import sys
import weakref
from types import SimpleNamespace

import numpy
import pandas
import pytest

from elbowroom import retry_on_oom


def failing_once(action, **options):
    calls = []

    def attempt(given):
        calls.append(1)
        result = action(given)
        if len(calls) == 1:
            raise MemoryError
        return result

    return retry_on_oom(attempt, **options), calls


def started(generator):
    next(generator)
    return generator


def filled_queue():
    (made := queue.Queue()).put(1)
    return made


def table(rows):
    return pandas.DataFrame({"n": numpy.ones(rows), "text": "x", "lists": [[1]] * rows})


CHANGES = {
    "array": (lambda: numpy.zeros(3), lambda a: a.__isub__(1)),
    "one element of many": (lambda: numpy.zeros(1 << 19), lambda a: a.__setitem__(12345, 1)),
    "order": (lambda: numpy.array([2, 1]), numpy.ndarray.sort),
    "strided": (lambda: numpy.zeros((4, 4))[:, 1], lambda a: a.fill(1)),
    "mask": (lambda: numpy.ma.array([1, 2], mask=[0, 0]), lambda a: a.__setitem__(0, numpy.ma.masked)),
    "nested": (lambda: {"a": [(numpy.zeros(1),)]}, lambda d: d["a"][0][0].fill(1)),
    "deep in a long list": (lambda: [[numpy.zeros(1)] for _ in range(500)], lambda a: a[333][0].fill(1)),
    "attribute": (
        lambda: SimpleNamespace(inner=SimpleNamespace(w=numpy.zeros(1))),
        lambda o: o.inner.w.fill(1),
    ),
    "attribute replaced": (lambda: SimpleNamespace(w=numpy.zeros(1)), lambda o: setattr(o, "w", o.w - 1)),
    "bytearray": (lambda: bytearray(4), bytearray.pop),
    "array.array": (lambda: array.array("i", [1, 2]), array.array.reverse),
    "list": (lambda: [1, 2], list.pop),
    "long list": (lambda: list(range(1000)), lambda a: a.__setitem__(501, 0)),
    "dict": (lambda: {"total": 0}, lambda d: d.__setitem__("total", d["total"] + 1)),
    "iterator": (lambda: iter(range(9)), next),
    "map": (lambda: map(abs, range(9)), next),
    "generator": (lambda: (n for n in range(9)), next),
    "started generator": (lambda: started(1 for _ in range(9)), next),
    "nested iterator": (lambda: {"rows": iter("abc")}, lambda d: next(d["rows"])),
    "iterator in an object": (lambda: SimpleNamespace(rows=iter("abc")), lambda o: next(o.rows)),
    "queue": (filled_queue, queue.Queue.get_nowait),
    "queue in an object": (lambda: SimpleNamespace(work=filled_queue()), lambda o: o.work.get()),
    "list in an object": (lambda: SimpleNamespace(work=[1, 2]), lambda o: o.work.pop()),
    "UserList": (lambda: collections.UserList([1]), lambda rows: rows.pop()),
    "column": (lambda: table(2), lambda d: d.__setitem__("n", d.n * 2)),
    "text in a long table": (lambda: table(5000), lambda d: d.loc.__setitem__((777, "text"), "!")),
    "rows": (lambda: table(3), lambda d: d.drop(index=0, inplace=True)),
    "column names": (lambda: table(3), lambda d: setattr(d, "columns", ["a", "b", "c"])),
    "read": (lambda: io.BytesIO(b"abc"), lambda f: f.read(1)),
    "written": (io.StringIO, lambda f: f.write("row")),
}


@pytest.mark.parametrize("case", CHANGES)
@pytest.mark.parametrize("options", [{}, {"fallback": pytest.fail}])
def test_a_change_is_an_error_that_names_the_argument(case, options):
    make, change = CHANGES[case]
    function, calls = failing_once(change, **options)
    with pytest.raises(MemoryError, match=r"not run again: the failed attempt .* argument 'given'") as caught:
        function(make())
    assert calls == [1] and type(caught.value.__cause__) is MemoryError


@pytest.mark.parametrize("case", sorted(CHANGES.keys() - {"map", "started generator"}))
def test_the_same_arguments_unchanged_are_retried(case):
    function, calls = failing_once(lambda _: "done")
    assert function(CHANGES[case][0]()) == "done" and calls == [1, 1]


def test_a_text_file_that_a_loop_has_begun_on(tmp_path):
    (tmp_path / "rows").write_text("1\n2\n")
    with open(tmp_path / "rows") as rows, pytest.raises(MemoryError, match="Pass its path"):
        failing_once(next)[0](rows)


def test_what_is_bound_to_the_function_counts():
    def step(weights):
        weights -= 1
        raise MemoryError

    with pytest.raises(MemoryError, match="what is bound to the function"):
        retry_on_oom(functools.partial(step, weights := numpy.zeros(1)))()
    assert weights == -1


def test_an_object_may_count_log_and_cache():
    def work(owner):
        owner.calls += 1
        owner.log.write("begun")
        owner.history.append(owner.calls)
        owner.cache.clear()
        owner.table = numpy.ones(2) if owner.table is None else owner.table

    owner = SimpleNamespace(calls=0, log=io.StringIO(), history=[], cache={1: numpy.ones(2)}, table=None)
    failing_once(work)[0](owner)
    assert owner.calls == 2


def test_the_check_keeps_no_array_alive():
    def drop(rows):
        alive = weakref.ref(rows[0])
        rows.clear()
        return alive() is None

    assert retry_on_oom(drop)([numpy.ones(3)])


@pytest.mark.parametrize("seed", range(30))
def test_any_one_change_in_a_random_structure_is_found(seed):
    rng, arrays = random.Random(seed), []

    def build(depth):
        if not depth:
            arrays.append(numpy.zeros(rng.randint(1, 9), rng.choice("bifd")))
            return arrays[-1]
        items = [build(depth - 1) for _ in range(rng.choice([1, 3, 70 if depth == 1 else 2]))]
        return rng.choice([list, tuple, lambda a: dict(enumerate(a)), lambda a: SimpleNamespace(a=a)])(items)

    structure = build(3)
    with pytest.raises(MemoryError, match="not run again"):
        failing_once(lambda _: rng.choice(arrays)[-1:].fill(1))[0](structure)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8"])
@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.mul_(2),
        lambda t: t.data.mul_(2),
        lambda t: t.data.neg_(),
        lambda t: t.numpy()[7:8].fill(3),
    ],
)
def test_a_changed_tensor(torch, dtype, mode, change):
    with getattr(torch, mode)(), pytest.raises(MemoryError, match="changed an array"):
        failing_once(change)[0](torch.ones(4096, dtype=getattr(torch, dtype)))


def training(torch):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
    return SimpleNamespace(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), x=torch.rand(8, 3)
    )


def backward(run):
    run.model(run.x).square().sum().backward()


def test_a_repeated_training_step_gives_what_one_would(torch):
    once, twice = training(torch), training(torch)
    for _ in range(2):
        for run, function in ((once, backward), (twice, failing_once(backward)[0])):
            function(run)
            run.optimizer.step()
            run.optimizer.zero_grad()
    torch.testing.assert_close(twice.model.state_dict(), once.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("zeroes", [True, False])
def test_gradients_are_not_accumulated_twice(torch, zeroes):
    backward(run := training(torch))
    wanted = copy.deepcopy(run.model[0].weight.grad)
    with contextlib.nullcontext() if zeroes else pytest.raises(MemoryError, match="added to gradients"):
        failing_once(lambda run: (zeroes and run.optimizer.zero_grad(), backward(run)))[0](run)
        assert torch.equal(run.model[0].weight.grad, wanted)


@pytest.mark.parametrize(
    "step", [lambda run: run.optimizer.step(), lambda run: run.model[0].bias.data.add_(1)]
)
def test_an_optimizer_step_is_not_taken_twice(torch, step):
    with pytest.raises(MemoryError, match="changed an array"):
        failing_once(lambda run: (backward(run), step(run)))[0](training(torch))


def test_a_model_may_be_moved_or_converted(torch):
    assert (
        failing_once(lambda model: model.double()[0].weight.dtype)[0](training(torch).model) is torch.float64
    )


def test_a_scheduler_is_not_stepped_twice(torch):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(training(torch).optimizer, 0.5)
    scheduler.optimizer.step()
    with pytest.raises(MemoryError, match="stepped a learning-rate scheduler"):
        failing_once(lambda each: each.step())[0](scheduler)


def test_a_lazy_module_is_retried(torch):
    model = torch.nn.Sequential(torch.nn.LazyLinear(4), torch.nn.LazyBatchNorm1d())
    assert failing_once(lambda model: model(torch.ones(2, 3)).shape)[0](model) == (2, 4)


def test_what_begins_afresh_at_each_use_is_retried(torch, tmp_path):
    def read(given):
        print(end="", file=given[2])
        return int(given[0]["a"].sum()), len(list(given[1]))

    numpy.savez(tmp_path / "arrays", a=numpy.ones(3))
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, persistent_workers=True)
    next(iter(loader))
    with numpy.load(tmp_path / "arrays.npz") as archive:
        assert failing_once(read)[0]((archive, loader, sys.stdout)) == (3, 4)
