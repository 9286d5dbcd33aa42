"""It behaves as ThreadPoolExecutor does. Where a test takes `pool`, it runs on both."""

import asyncio
import concurrent.futures as futures
import gc
import itertools
import signal
import subprocess
import sys
import sysconfig
import textwrap
import threading
import weakref
from importlib.util import find_spec
from pathlib import Path

import pytest

import elbowroom
from _executor.helpers import PATIENCE, Gate, until


@pytest.fixture(params=["threads", "elbowroom"])
def pool(request, make):
    return futures.ThreadPoolExecutor if request.param == "threads" else make


def python(text):
    command = [sys.executable, "-c", "import elbowroom, os, sys, time\n" + textwrap.dedent(text)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_results_and_errors(pool):
    with pool(3) as ex:
        assert ex.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert list(ex.map(pow, range(9), range(9), chunksize=2)) == list(map(pow, range(9), range(9)))
        assert isinstance(ex.submit(sys.exit, 3).exception(), SystemExit)
        results = ex.map(divmod, [1, 1, 1], [2, 0, 5])
        assert next(results) == (0, 1)
        with pytest.raises(ZeroDivisionError):
            next(results)
    with pytest.raises(RuntimeError, match="cannot schedule new futures after shutdown"):
        ex.submit(int)


def test_one_worker_keeps_the_order(pool):
    order = []
    with pool(1) as ex:
        ex.map(order.append, range(500))
    assert order == list(range(500))


def test_only_a_queued_task_can_be_cancelled(pool):
    gate, ran = Gate(), []
    with pool(1) as ex:
        running, queued, kept = ex.submit(gate), ex.submit(ran.append, 1), ex.submit(ran.append, 2)
        gate.reached()
        assert (running.running(), running.cancel(), queued.cancel()) == (True, False, True)
        gate.open()
        assert futures.wait([running, queued, kept]).not_done == set()
    assert ran == [2]


def test_shutdown_can_cancel_the_queue(pool):
    ex, gate = pool(1), Gate()
    running, queued = ex.submit(gate), [ex.submit(int) for _ in range(9)]
    gate.reached()
    ex.shutdown(wait=False, cancel_futures=True)
    assert all(each.cancelled() for each in queued)
    gate.open()
    ex.shutdown()
    assert running.result(0) is None


def test_a_map_that_times_out_cancels_the_rest(pool):
    gate, ran = Gate(), []
    with pool(1) as ex:
        ex.submit(gate)
        with pytest.raises(futures.TimeoutError):
            next(ex.map(ran.append, range(3), timeout=0))
        gate.open()
    assert ran == []


def test_wait_and_as_completed(pool):
    gate = Gate()
    with pool(2) as ex:
        slow, quick = ex.submit(gate), ex.submit(int)
        assert futures.wait([slow, quick], return_when=futures.FIRST_COMPLETED) == ({quick}, {slow})
        completed = futures.as_completed([slow, quick])
        assert next(completed) is quick
        gate.open()
        assert list(completed) == [slow]


def test_asyncio(pool):
    async def main(ex):
        return await asyncio.gather(
            *(asyncio.get_running_loop().run_in_executor(ex, abs, -n) for n in range(9))
        )

    with pool(4) as ex:
        assert asyncio.run(main(ex)) == list(range(9))


def test_blocked_tasks_reach_max_workers_and_no_more(pool):
    barrier = threading.Barrier(12, timeout=PATIENCE)
    with pool(12) as ex:
        threads = set(ex.map(lambda _: (barrier.wait(), threading.get_ident())[1], range(36)))
    assert len(threads) == 12


def test_it_keeps_neither_arguments_nor_results(pool):
    class Thing:
        pass

    gc.disable()
    try:
        with pool(2) as ex:
            seen = weakref.ref(thing := Thing())
            future = ex.submit(id, thing)
            del thing
            future.result()
            until(lambda: seen() is None)
            for result in ex.map(lambda _: Thing(), range(5)):
                seen = weakref.ref(result)
                del result
                until(lambda seen=seen: seen() is None)
    finally:
        gc.enable()


def test_dropping_it_ends_its_threads():
    before = set(threading.enumerate())
    results = elbowroom.Executor(device="cpu").map(abs, range(-5, 0))
    assert list(results) == [5, 4, 3, 2, 1]
    del results
    until(lambda: set(threading.enumerate()) <= before)


def test_an_endless_map_stays_within_its_buffer(make):
    source = itertools.count()
    results = make().map(abs, source, buffersize=4)
    assert list(itertools.islice(results, 100)) == list(range(100))
    assert next(source) == 104


def test_the_progress_bar(make, capsys):
    assert list(make().map(abs, range(7), progress=True)) == list(range(7))
    out, err = capsys.readouterr()
    assert out == "" and "abs" in err and "7/7" in err


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda make: make(0), "greater than 0"),
        (lambda make: make("cuda"), "write device='cuda'"),
        (lambda make: make(2.5), "whole number, not 2.5$"),
        (lambda make: make(memory="8"), "8M or 8G"),
        (lambda make: make(memory=0.5), "50%"),
        (lambda make: make(memory=True), "number of bytes"),
        (lambda make: make().options(memory=-1), "usable"),
        (lambda make: make().options(split=2), "divide, combine"),
        (lambda make: make().options(fallback="cpu"), "function"),
        (lambda make: make().options(retry=3), "True or False"),
        (lambda make: make().map(abs, [], buffersize=0), "buffersize"),
        (lambda _: elbowroom.Executor(device="gpu"), "cuda:0"),
        (lambda _: elbowroom.Executor(device=["cpu", "cuda:0"]), "one or more GPUs"),
    ],
)
def test_bad_input(make, attempt, words):
    with pytest.raises((TypeError, ValueError), match=words):
        attempt(make)


def test_exit_waits_for_the_queue():
    program = python("""
        ex = elbowroom.Executor(2, device="cpu")
        for n in range(6):
            ex.submit(lambda: time.sleep(0.05) or os.write(1, b"x"))
    """)
    assert program.communicate(timeout=PATIENCE) == ("xxxxxx", "")


@pytest.mark.parametrize("wait", ["with ex: futures[0].result()", "ex.shutdown()", "futures[0].result()"])
@pytest.mark.slow
def test_ctrl_c_waits_neither_for_the_queue_nor_for_a_long_task(wait):
    program = python(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ex = elbowroom.Executor(1, device="cpu")
        futures = [ex.submit(lambda: time.sleep(0.3) or print("began", flush=True) or time.sleep(999))]
        futures.append(ex.submit(print, "queued"))
        {wait}
    """)
    assert program.stdout.readline() == "began\n"
    program.send_signal(signal.SIGINT)
    out, err = program.communicate(timeout=PATIENCE)
    assert out == "" and err.endswith("KeyboardInterrupt\n")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_forked_child_is_told_to_make_its_own():
    program = python("""
        ex = elbowroom.Executor(device="cpu")
        ex.submit(int).result()
        if os.fork():
            sys.exit(os.wait()[1])
        try:
            ex.submit(int)
        except RuntimeError as error:
            print(error, elbowroom.Executor(device="cpu").submit(abs, -7).result())
    """)
    assert program.communicate(timeout=PATIENCE)[0].endswith("make a new Executor in the child 7\n")


@pytest.mark.slow
def test_cpythons_own_tests():
    # Many interpreters are installed without them. Debian's, for the same version, serve as well.
    libraries = sysconfig.get_path("stdlib"), f"/usr/lib/python{sysconfig.get_python_version()}"
    found = [each for library in libraries for each in Path(library, "test").glob("test_concurrent_futures*")]
    if not (found and find_spec("test")):
        pytest.skip("CPython's executor tests are not installed for this version")
    program = Path(__file__).parent / "programs" / "cpython.py"
    done = subprocess.run([sys.executable, program, found[0].parent], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
