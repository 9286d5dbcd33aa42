"""`retry_on_oom` and `on_pressure` on the simulated GPU, which has 8176 MiB beside a context."""

import sys

import pytest
from _runtime.simulated import CACHES, PRELUDE, PROGRAMS, evaluate


@pytest.mark.parametrize("how", ["plain", "guard", "run"])
def test_it_finds_the_largest_size_and_leaves_the_gpu_free(machine, how):
    program = """
        use()
        @elbowroom.retry_on_oom(shrink="batch_size")
        def run(weights, batch_size):
            held = Block(weights)
            return [Block(100 * batch_size) and held and batch_size for _ in "x"][0]

        sizes = [run(1000, 256) for _ in range(8)]
        try:
            run(8100, 4)
        except RuntimeError:
            print((sizes[-1], free_mebibytes(), sorted({"torch", "cupy", "numba", "jax"} & set(sys.modules))))
    """
    assert evaluate(machine, program, how=how) == (71, 8176, [])


@pytest.mark.parametrize("cache", CACHES)
def test_it_reclaims_each_cache_without_the_guard(machine, cache):
    program = f"use(); {cache}(6400); print(elbowroom.retry_on_oom(lambda: Block(4000).size // MIB)())"
    assert evaluate(machine, program) == 4000


def test_the_guard_calls_a_registered_method(machine):
    program = """
        class Cache(list):
            def drop(self):
                self.clear()

        use()
        cache = Cache([Block(6000)])
        elbowroom.on_pressure(cache.drop)
        print((Block(4000).size // MIB, len(cache)))
    """
    assert evaluate(machine, program, how="guard") == (4000, 0)


def test_the_guard_and_the_decorator_report_a_callbacks_exception_once_in_all(machine):
    program = """
elbowroom.guard()
use()
calls = []
elbowroom.on_pressure(lambda: calls.append(1) or 1 / 0)
held = Block(6000)
elbowroom.retry_on_oom(lambda: Block(4000), fallback=lambda: None)()
print(len(calls))
"""
    job = machine.spawn(sys.executable, "-c", PRELUDE + program, env={"PYTHONPATH": str(PROGRAMS)}).succeeds()
    assert int(job.out) > 1 and job.err.count("raised ZeroDivisionError") == 1


ALWAYS_FAILS = """
tried = []
@elbowroom.retry_on_oom(shrink="n", fallback=lambda n: "fallback")
def run(n):
    tried.append(n)
    raise RuntimeError({text!r})

use()
{before}
try:
    print((run(4), tried))
except RuntimeError:
    print(("raised", tried))
"""


@pytest.mark.parametrize(
    ("before", "outcome"), [("", ("raised", [4, 4])), ("held = Block(8100)", ("fallback", [4, 4, 2, 1]))]
)
def test_a_doubtful_status_is_believed_only_on_a_full_gpu(machine, before, outcome):
    program = ALWAYS_FAILS.format(text="CUSOLVER_STATUS_INTERNAL_ERROR", before=before)
    assert evaluate(machine, program) == outcome


def test_a_destroyed_context_is_not_retried_whatever_the_error_says(machine):
    program = ALWAYS_FAILS.format(text="CUBLAS_STATUS_ALLOC_FAILED", before="")
    assert evaluate(machine, program, _ELBOWROOM_SIM_FAIL="cuMemGetInfo:1+:700") == ("raised", [4])


def test_nothing_is_retried_during_a_graph_capture(machine):
    program = ALWAYS_FAILS.format(text="CUDA out of memory.", before="cache_in_torch(2, is_capturing=True)")
    assert evaluate(machine, program) == ("raised", [4])


def test_retrying_does_not_make_the_guard_too_late(machine):
    program = """
        def run():
            raise MemoryError
        print((elbowroom.retry_on_oom(run, fallback=driver_is_loaded)(), elbowroom.guard()))
    """
    assert evaluate(machine, program, how="bare") == (False, True)
