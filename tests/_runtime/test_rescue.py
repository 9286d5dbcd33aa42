"""A call that fails while the process's own caches hold the GPU, which has 8 GiB."""

import os
import subprocess
from pathlib import Path

import pytest
from _runtime.scripts import governed, guarded, reports

both_ways = pytest.mark.parametrize("start", [guarded, governed])
ALLOCATE = "say('got', cuda.cuMemAlloc_v2(result(), size(4096)))"


@pytest.fixture(scope="module")
def torch_pool(tmp_path_factory):
    library = tmp_path_factory.mktemp("torch") / "libc10_cuda.so"
    source = Path(__file__).parents[1] / "native/torch_pool.c"
    subprocess.run(
        [*os.environ.get("CC", "cc").split(), "-shared", "-fPIC", source, "-o", library], check=True
    )
    return str(library)


@both_ways
@pytest.mark.parametrize("holder", ["cupy", "numba", "Torch", "Garbage"])
def test_each_kind_of_cache_gives_way(machine, start, holder):
    job = start(machine, f"import gc; gc.disable(); {holder}(6144)\n{ALLOCATE}").succeeds()
    assert job.out.endswith("got 0\n")
    assert reports(job) == [
        "elbowroom: job.py:4: CUDA ran out of GPU memory asking for 4.0 GiB,"
        " and was rescued by reclaiming 6.0 GiB."
    ]


@pytest.mark.parametrize(
    ("mebibytes", "emptied"),
    [
        (1000, "cupy"),
        (3000, "cupy garbage"),
        (5000, "cupy garbage first"),
        (7000, "cupy garbage first second"),
    ],
)
def test_the_cheapest_goes_first_and_no_more_than_is_needed(machine, mebibytes, emptied):
    body = f"""
        import gc; gc.disable()
        cupy(2000), Garbage(2000)
        caches = Cache("first", 2000), Cache("second", 2000)
        for cache in caches: elbowroom.on_pressure(cache.clear)
        say("got", cuda.cuMemAlloc_v2(result(), size({mebibytes})))
        os._exit(0)
    """
    assert guarded(machine, body).succeeds().out.replace("emptied", "").split() == [
        *emptied.split(),
        "got",
        "0",
    ]


def test_a_callback_that_raises_is_named_once_and_the_next_still_runs(machine):
    body = """
        cache = Cache("mine", 0)
        elbowroom.on_pressure(lambda: 1 / 0), elbowroom.on_pressure(cache.clear)
        for _ in range(2):
            cache.blocks.append(block(6000))
            cuda.cuMemFree_v2(block(4000))
    """
    job = guarded(machine, body).succeeds()
    assert (job.out.count("emptied mine"), job.err.count("raised ZeroDivisionError")) == (2, 1)


@both_ways
def test_a_call_without_a_size_is_rescued(machine, start):
    job = start(machine, "cupy(8176)\nsay('got', cuda.cuStreamCreate(result(), 0))").succeeds()
    assert job.out == "emptied cupy\ngot 0\n"
    assert "job.py:4: CUDA ran out of GPU memory, and was rescued" in job.err


def test_each_place_is_reported_once(machine):
    body = """
        cache = cupy(0)
        for _ in range(3):
            cache.blocks.append(block(6000))
            cuda.cuMemAlloc_v2(ctypes.byref(one := ctypes.c_void_p()), size(4000)); cuda.cuMemFree_v2(one)
            cache.blocks.append(block(6000))
            cuda.cuMemAlloc_v2(ctypes.byref(two := ctypes.c_void_p()), size(4000)); cuda.cuMemFree_v2(two)
        say("rescues", cuda.elbowroom_rescues())
    """
    job = guarded(machine, body).succeeds()
    assert job.out.endswith("rescues 6\n")
    assert [line.split()[1] for line in reports(job)] == ["job.py:6:", "job.py:8:"]


@both_ways
def test_a_failure_is_reported_before_the_library_aborts(machine, start):
    body = """
        import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); block(6144), cupy(1024)
        if cuda.cuMemAlloc_v2(result(), size(4096)): os.write(2, b"library: giving up\\n"); os.abort()
    """
    assert start(machine, body).end().err.partition("elbowroom: job 1 (job.py) failed")[0].splitlines()[
        -2:
    ] == [
        "elbowroom: job.py:4: CUDA ran out of GPU memory asking for 4.0 GiB, and reclaiming 1.0 GiB did not"
        " help. This process holds 6.0 GiB of the GPU's 8.0 GiB.",
        "library: giving up",
    ]


def test_nothing_is_emptied_during_a_capture(machine):
    body = f"""
        cupy(6000)
        cuda.cuStreamCreate(ctypes.byref(stream := ctypes.c_void_p()), 0)
        assert cuda.cuStreamBeginCapture_v2(stream, 2) == 0
        {ALLOCATE}
        assert cuda.cuStreamEndCapture(stream, result()) == 0
        {ALLOCATE}
    """
    job = guarded(machine, body).succeeds()
    assert job.out == "got 2\nemptied cupy\ngot 0\n"
    assert "during a graph capture" in reports(job)[0]


def test_a_cache_whose_lock_the_failing_thread_holds_costs_a_timeout_and_no_hang(machine):
    body = f"""
        with cupy(6000).lock:
            {ALLOCATE}
        {ALLOCATE}
    """
    job = guarded(machine, body).succeeds()
    assert job.out == "got 2\nemptied cupy\ngot 0\n"
    assert "took too long" in reports(job)[0]


def test_the_gil_is_not_lent_while_another_thread_could_take_it_and_want_our_lock(machine):
    body = """
        import time
        cache = cupy(6000)
        threading.Thread(target=lambda: time.sleep(60), daemon=True).start(); time.sleep(0.2)
        say("got", ctypes.PyDLL("libcuda.so.1").cuMemAlloc_v2(result(), size(4096)))
        while cache.blocks: time.sleep(0.01)
    """
    assert "job.py:6" in (line := reports(guarded(machine, body).prints("got 2").succeeds())[0])
    assert "holds the GIL" in line


@both_ways
def test_pytorch_empties_its_own_cache_and_then_gets_the_others(machine, start, torch_pool):
    machine.environ["TORCH_POOL"] = torch_pool
    body = """
        torch = Torch(3000); cupy(3000)
        say("got", torch.take(4000))
        say("got", torch.take(4000))
    """
    job = start(machine, body).succeeds()
    assert job.out == "emptied torch\ngot 0\nemptied cupy\ngot 0\n"
    assert ["PyTorch ran out" in line for line in reports(job)] == [True]


def test_a_private_pool_gets_no_trial_failure_while_a_neighbour_asks_for_the_cache(machine, torch_pool):
    machine.environ["TORCH_POOL"] = torch_pool
    holder = machine.holder(6000)
    body = """
        import time
        torch, cache = Torch(100), cupy(100)
        with torch.use_mem_pool(), torch.lock:
            say("inside")
            while cache.blocks: time.sleep(0.01)
            say("got", torch.take(3000))
    """
    job = governed(machine, body).prints("inside")
    neighbour = machine.actor("need:3000")
    job.says("is waiting for")
    holder.succeeds()
    assert job.succeeds().out.endswith("got 0\n") and neighbour.succeeds()


def test_threads_at_the_edge_of_memory_never_hang(machine):
    body = """
        cache, codes = cupy(0), []
        def churn():
            cuda.cuCtxSetCurrent(context)
            while cuda.elbowroom_rescues() < 1000:
                codes.append(code := cuda.cuMemAlloc_v2(ctypes.byref(new := ctypes.c_void_p()), size(900)))
                if not code:
                    with cache.lock: cache.blocks.append(new)
        threads = [threading.Thread(target=churn) for _ in range(8)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        say("codes", *sorted(set(codes)))
    """
    assert guarded(machine, body).succeeds().out.endswith("codes 0\n")


def oldest_python():
    found = sorted(
        Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob("versions/3.8*/bin/python")
    )
    return next(iter([*found, *Path("/usr/bin").glob("python3.8")]), None)


@pytest.mark.skipif(not oldest_python(), reason="needs Python 3.8")
def test_a_job_in_python_3_8_is_rescued(machine):
    job = governed(machine, f"Garbage(6000)\n{ALLOCATE}", python=str(oldest_python())).succeeds()
    assert job.out == "emptied garbage\ngot 0\n"
    assert "job.py:4" in job.err
