"""The documented Python names and their signatures. A release may add to them, and take nothing away."""

import concurrent.futures
import dataclasses
import inspect
import json

import numpy
import pytest

import elbowroom

SUBMITTER = {
    "options": "(*, memory=None, split=None, fallback=None, retry=None)",
    "submit": "(fn, /, *args, **kwargs)",
    "map": "(fn, *iterables, timeout=None, chunksize=1, buffersize=None, progress=False)",
    "shutdown": "(wait=True, *, cancel_futures=False)",
    "capacity": "(fn, /, *args, **kwargs)",
    "put": "(array, *, group=None)",
    "stats": "()",
}
STATS = (
    "submitted finished failed cancelled running queued peak_running workers waits retries splits fallbacks"
    " budget_bytes reserved_bytes result_bytes resident_bytes pinned_bytes pageable_bytes disk_bytes"
    " evictions fetched_bytes written_back_bytes"
)


def signature(function):
    """Return its parameters as text, without their annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))


def signatures(owner, names):
    return {name: signature(getattr(owner, name)) for name in names}


@pytest.fixture
def executor():
    with elbowroom.Executor(device="cpu") as made:
        yield made


def test_the_package():
    assert signatures(elbowroom, elbowroom.__all__) == {
        "Executor": "(max_workers=None, *, device=None, memory=None)",
        "available": "(device=None)",
        "explain": "(text_or_exception, /)",
        "guard": "(*, overflow=None)",  # the keyword is since 0.1.0
        "on_pressure": "(callback)",
        "retry_on_oom": "(function=None, /, *, shrink=None, fallback=None)",
    }


def test_the_executor_and_what_its_options_return(executor):
    for each in (executor, executor.options(retry=True)):
        assert isinstance(each, concurrent.futures.Executor)
        assert signatures(each, SUBMITTER) == SUBMITTER
        assert {name: type(value) for name, value in each.stats().items()} == dict.fromkeys(
            STATS.split(), int
        )


def test_a_handle(executor):
    handle = executor.put(numpy.ones((2, 3), "float32"))
    methods = {
        "reduce": "(operation='sum', identity=None)",
        "get": "(*, partial=False)",
        "snapshot": "(*, partial=False)",
        "to": "(device)",
        "free": "()",
    }
    assert signatures(handle, methods) == methods
    assert (handle.shape, handle.dtype, handle.nbytes, handle.device) == ((2, 3), "float32", 24, "cpu")
    executor.submit(lambda array: array.fill(2), handle.write)
    assert executor.submit(numpy.sum, handle.read).result() == 12


def test_a_diagnosis_is_the_commands_json(machine):
    log = 'Traceback (most recent call last):\n  File "/srv/a.py", line 8, in f\nCUDA error: out of memory'
    printed = machine.elbowroom("explain", "--json", "-").tell(log).succeeds().out
    assert dataclasses.asdict(diagnosis := elbowroom.explain(log)) == json.loads(printed)
    assert f"{diagnosis.cause}" == "oom-capacity" and "oom-capacity" in str(diagnosis)


def test_the_ray_module():
    pytest.importorskip("ray")
    from elbowroom import ray as module

    assert signatures(module, module.__all__) == {
        "Executor": "(address=None, *, max_workers=None, memory=None)",
        "remote": "(function=None, /, **options)",
        "with_resources": "(trainable, resources=None)",
    }
    methods = {name: SUBMITTER[name] for name in ("options", "submit", "shutdown")}
    methods["map"] = "(fn, *iterables, timeout=None, chunksize=1, buffersize=None)"
    assert issubclass(module.Executor, concurrent.futures.Executor)
    assert signatures(module.Executor, methods) == methods
