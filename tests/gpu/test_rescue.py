"""A process's own caches hold the GPU, a library needs memory, and the guard finds it some.

Only a library's first use is sure to need memory, so each case has a process of its own. They start side
by side, and then take turns at filling the GPU. Each test judges one process's record.
"""

import json
import re
import sys
import time
from dataclasses import dataclass, field
from importlib.util import find_spec

import pytest
from gpu.gpu_harness import PROGRAMS, Attended, left_s
from harness import GIB, MIB, START_TIMEOUT_S, STEP_TIMEOUT_S, StepFailed, poll

pytestmark = pytest.mark.gpu

CASE_PROGRAM = (sys.executable, PROGRAMS / "guard_case.py")
BOTH = ("run", "guard")
ALL = ("run", "guard", "plain")
ROOM_PER_PROCESS = 3 * GIB // 2
TURN_TIMEOUT_S = 12.0
TURNS_TIMEOUT_S = 50.0  # after this, turns are cut short, so that many hangs do not add up
# A queue reports its errors under the name of its creator, and nothing else there makes a cuBLAS handle.
MAGMA_QUEUE_ERROR = "CUBLAS error: out of memory (3) in magma_spotrs_gpu"
RESCUE = re.compile(r"^elbowroom: (\S+): (.+) ran out of GPU memory.*, and was rescued by reclaiming", re.M)


@dataclass(frozen=True)
class Case:
    function: str
    library: str = ""
    holder: str = "torch"
    modes: tuple[str, ...] = BOTH
    forked: bool = False

    @property
    def missing(self):
        holder = self.holder if self.holder in ("cupy", "numba") else "torch"
        needs = {name.replace("numba", "numba_cuda") for name in (self.function.split(".")[0], holder)}
        return sorted(name for name in needs if not find_spec(name))


RESCUED = {
    "multivariate-normal": Case("torch.multivariate_normal", modes=ALL),
    "first-matmul": Case("torch.first_matmul", "cuBLAS", modes=ALL),
    "cholesky-and-eigh": Case("torch.cholesky_and_eigh", "MAGMA", modes=ALL),
    "first-convolution": Case("torch.first_convolution", "cuDNN", modes=ALL),
    "fft": Case("torch.fft", "cuFFT", modes=ALL),
    "torch-starves-cupy": Case("cupy.allocation", "CuPy", modes=ALL),
    "sort-on-new-stream": Case("torch.sort_on_new_stream", modes=ALL),
    "matmul-backward": Case("torch.matmul_backward", "cuBLAS"),
    "matmul-in-forked-child": Case("torch.first_matmul", "cuBLAS", forked=True),
    "cupy-matmul": Case("cupy.first_matmul", "cuBLAS", "cupy"),
    "singular-values": Case("torch.singular_values", "cuSOLVER"),
    "qr-on-second-thread": Case("torch.qr_on_second_thread", "cuSOLVER"),
    "batch-norm": Case("torch.batch_norm", "cuDNN"),
    "convolution-backward": Case("torch.convolution_backward", "cuDNN"),
    "real-fft-2d": Case("torch.real_fft_2d", "cuFFT"),
    "cupy-fft": Case("cupy.fft", "cuFFT", "cupy"),
    "incomplete-lu": Case("cupy.incomplete_lu", "cuSPARSE", "cupy"),
    "xorwow": Case("cupy.xorwow", "cuRAND", "cupy"),
    "mersenne-twister": Case("cupy.mersenne_twister", "cuRAND", "cupy"),
    "magma-queue": Case("torch.magma_queue", "MAGMA"),
    "cupy-starves-torch": Case("torch.allocation", "PyTorch", "cupy", ALL),
    "torch-starves-numba": Case("numba.allocation", modes=("run",)),
    "numba-starves-torch": Case("torch.allocation", "PyTorch", "numba", ("run",)),
    "torch-starves-stream-ordered-pool": Case("cupy.stream_ordered_allocation", "CuPy", modes=("run",)),
    "garbage-in-a-cycle": Case("torch.allocation", "PyTorch", "cycle", ("guard",)),
    "on-pressure-callback": Case("torch.first_matmul", "cuBLAS", "callback", ("guard",)),
}
# Where a call has to fail, there is no governor: it would have the call wait for the other processes.
CASES = RESCUED | {
    "stream-ordered-pool": Case("torch.sort_on_new_stream", holder="pool", modes=("guard",)),
    "magma-queue-unguarded": Case("torch.magma_queue", "MAGMA", modes=("plain",)),
    "graph-capture": Case("torch.graph_capture", modes=("guard",)),
    "hopeless-matmul": Case("torch.first_matmul", "cuBLAS", "live", ("guard",)),
    "hopeless-magma-queue": Case("torch.magma_queue", "MAGMA", "live", ("guard",)),
}


@dataclass(repr=False)
class Record(Attended):
    """What became of one case in one mode."""

    name: str = ""
    mode: str = ""
    place: str = ""
    outcome: dict = field(default_factory=dict)
    seconds: float = 0.0
    exit_status: int | None = None
    stderr: str = ""

    @property
    def libraries(self):
        """Those whose rescue was reported at the operation's own line."""
        return [library for place, library in RESCUE.findall(self.stderr) if place == self.place]

    @property
    def summary(self):
        ending = self.failure or self.outcome.get("error") or f"rescued: {', '.join(self.libraries) or '-'}"
        return f"{self.mode:5} {self.name:34} {self.seconds:5.2f} s  {ending[:100]}"


def start(stage, name, mode):
    case, variables = CASES[name], {"OMP_NUM_THREADS": "1"}
    if case.holder == "pool":
        variables["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
    if case.holder == "live":  # or host RAM would rescue it
        variables["ELBOWROOM_NO_PARK"] = "1"
    if mode == "guard":  # its governor would have it wait for the other cases
        variables["ELBOWROOM_MAX_WAIT"] = "0s"
    command = [*CASE_PROGRAM, mode, case.holder, *["--fork"] * case.forked, case.function]
    launch = stage.run if mode == "run" else stage.start
    return Record(launch(f"{name}-{mode}", command, **variables), name=name, mode=mode)


def see_off(stage, record, timeout_s):
    """End the program, and wait for its memory: freed during a later turn, it would relieve the pressure."""
    pids = {record.program.process.pid, *(process.pid for process in record.program.tree())}
    with record.blamed():
        record.exit_status = record.program.finish(timeout_s)
    poll(lambda: pids.isdisjoint(stage.gpu.bytes_by_pid()), 3)


def take_turn(stage, record, timeout_s):
    free_bytes, began = stage.gpu.free_bytes(), time.monotonic()
    with record.blamed():
        record.program.send("go")
        record.outcome = json.loads(record.program.expect("outcome", timeout_s))
    if "result" not in record.outcome or stage.gpu.free_bytes() < 0.8 * free_bytes:
        see_off(stage, record, 5)
    record.seconds = time.monotonic() - began


def perform(stage, entries):
    records = [start(stage, name, mode) for name, mode in entries]
    deadline = time.monotonic() + START_TIMEOUT_S
    for record in records:
        with record.blamed():
            record.place = json.loads(record.program.expect("ready", left_s(deadline)))
        if record.failure:
            see_off(stage, record, 2)
    deadline = time.monotonic() + TURNS_TIMEOUT_S
    for record in records:
        if not record.failure:
            take_turn(stage, record, min(TURN_TIMEOUT_S, left_s(deadline, 2)))
    for record in records:
        record.program.hang_up()
    deadline = time.monotonic() + 2 * STEP_TIMEOUT_S
    for record in records:
        see_off(stage, record, left_s(deadline))
        record.stderr = record.program.stderr
        record.story = f"{record.failure}\n{record.program.transcript()}"
    return records


def perform_all(open_stage, modes):
    entries = [
        (name, mode)
        for name, case in CASES.items()
        for mode in case.modes
        if mode in modes and not case.missing
    ]
    records = []
    while entries:
        with open_stage() as stage:
            count = max(1, stage.gpu.free_bytes() // ROOM_PER_PROCESS)
            records += perform(stage, entries[:count])
            del entries[:count]
    return {(record.name, record.mode): record for record in records}


@pytest.fixture(scope="module")
def with_room(open_stage):
    """Each function's outcome without pressure and without Elbowroom.

    Functions share a process only with those of their library, whose settings they may change.
    """
    groups, outcomes = {}, {}
    for case in RESCUED.values():
        if not case.missing:
            groups.setdefault(case.library, {})[case.function] = None
    with open_stage() as stage:
        programs = {
            library: stage.start(f"{library} with room", [*CASE_PROGRAM, "--with-room", *functions])
            for library, functions in groups.items()
        }
        deadline = time.monotonic() + START_TIMEOUT_S
        for library, program in programs.items():
            for function in groups[library]:
                try:
                    outcomes[function] = json.loads(program.expect("outcome", left_s(deadline)))
                except StepFailed as error:
                    program.dump_stacks()
                    outcomes[function] = {"error": str(error)}
                outcomes[function]["story"] = program.transcript()
    return outcomes


@pytest.fixture(scope="module")
def record_of(open_stage, show):
    """Looks up a record. The first look performs all the cases with a governor, or all those without."""
    records, performed = {}, set()

    def look_up(name, mode):
        if missing := CASES[name].missing:
            pytest.skip(f"needs {' and '.join(missing)}")
        modes = ("run",) if mode == "run" else ("guard", "plain")
        if modes not in performed:
            performed.add(modes)
            began, fresh = time.monotonic(), perform_all(open_stage, modes)
            records.update(fresh)
            took = f"{len(fresh)} processes in {time.monotonic() - began:.0f} s"
            show(*(record.summary for record in fresh.values()), took)
        print(records[name, mode].story)
        return records[name, mode]

    return look_up


def assert_right_result(record, with_room):
    assert not record.failure
    assert record.outcome.get("error") is None
    assert record.outcome["free_bytes"] < 32 * MIB, "the GPU was not full"  # the last 16 to 20 cannot be had
    expected = with_room[CASES[record.name].function]
    assert "result" in expected, f"it fails even with room:\n{expected['story']}"
    # Not bit for bit: some of these libraries add in whatever order their threads arrive.
    assert record.outcome["result"] == pytest.approx(expected["result"], rel=1e-6, abs=0)
    assert record.exit_status == 0


@pytest.mark.parametrize(
    ("name", "mode"), [(name, mode) for mode in BOTH for name, case in RESCUED.items() if mode in case.modes]
)
def test_is_rescued_with_the_right_result(with_room, record_of, name, mode):
    record = record_of(name, mode)
    assert_right_result(record, with_room)
    assert record.outcome["rescues"] > record.outcome["rescues_before"], "it needed no rescue"
    assert record.libraries, f"no rescue was reported at {record.place}"
    assert len(record.libraries) == len(set(record.libraries)), "a place was reported twice"


@pytest.mark.parametrize("name", [name for name, case in RESCUED.items() if "plain" in case.modes])
def test_fails_unguarded(with_room, record_of, name):
    record = record_of(name, "plain")
    assert "result" in with_room[CASES[name].function], "it fails even with room"
    assert record.place, "it failed before its turn"
    crashed = "ended without saying" in record.failure
    assert crashed or {"free_bytes", "error"} <= record.outcome.keys()
    said = record.stderr if crashed else record.outcome["error"]
    assert re.search(r"(?i)out.of.memory|alloc_failed|internal_error|not_initialized|find an engine", said)


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize(
    "library", ["cuBLAS", "cuSOLVER", "cuDNN", "cuFFT", "cuSPARSE", "cuRAND", "CuPy", "PyTorch"]
)
def test_report_names_the_library(record_of, library, mode):
    """In one of its cases at least: in the others, a kernel of the framework's may fail first."""
    names = [name for name, case in RESCUED.items() if case.library == library and mode in case.modes]
    named = {each for name in names for each in record_of(name, mode).libraries}
    assert any(library in each for each in named)


@pytest.mark.parametrize("mode", BOTH)
def test_report_names_magma_when_its_queue_is_rescued(record_of, mode):
    assert any("MAGMA" in library for library in record_of("magma-queue", mode).libraries)


def test_magma_case_fails_in_queue_creation_unguarded(record_of):
    assert MAGMA_QUEUE_ERROR in record_of("magma-queue-unguarded", "plain").stderr


def test_stream_ordered_pool_does_not_starve_a_new_stream(with_room, record_of):
    """No rescue is demanded: the driver may trim such a pool by itself before it fails a call."""
    assert_right_result(record_of("stream-ordered-pool", "guard"), with_room)


def test_nothing_is_reclaimed_during_graph_capture(record_of):
    record = record_of("graph-capture", "guard")
    assert record.outcome.get("result") == {
        "had_cache": True,
        "granted_during": False,
        "lost_bytes": 0,
        "granted_after": True,
        "counter": 2,
    }
    assert re.search(r"^elbowroom: guard_common.py:\d+: .* during a graph capture", record.stderr, re.M)
    assert record.outcome["rescues"] > record.outcome["rescues_before"]


@pytest.mark.parametrize(
    ("name", "own_message"),
    [("hopeless-matmul", "CUBLAS_STATUS"), ("hopeless-magma-queue", MAGMA_QUEUE_ERROR)],
)
def test_failure_is_reported_before_the_library_speaks(record_of, name, own_message):
    record = record_of(name, "guard")
    before, message, _ = record.stderr.partition(own_message)
    assert message, f"the library never said {own_message}"
    report = rf"^elbowroom: {record.place}: .*{CASES[name].library}.* ran out of .* This process holds"
    assert re.search(report, before, re.M)


def start_idle(stage, when):
    program = stage.start(when, [sys.executable, PROGRAMS / "guard_idle.py", when])
    return program, json.loads(program.expect("outcome", START_TIMEOUT_S))


@pytest.mark.xdist_group("standalone")
def test_guarded_process_is_a_job_to_a_running_governor(stage):
    stage.await_state(stage.run("host", ["cat"]), "running")
    standalone, outcome = start_idle(stage, "early")
    assert (outcome["returned"], outcome["in_front"], outcome["granted"]) == (True, True, True)
    assert outcome["warnings"] == []

    def is_listed():
        jobs = [job for job in stage.status()["jobs"] if job["label"] != "host"]
        return [(job["state"], (job["peak_bytes"] or 0) >= 256 * MIB) for job in jobs] == [("running", True)]

    assert poll(is_listed, 8)
    foreign = [process["pid"] for device in stage.status()["devices"] for process in device["foreign"]]
    assert outcome["pid"] not in foreign
    assert standalone.finish() == 0


@pytest.mark.xdist_group("standalone")
def test_guard_called_too_late_says_so(stage):
    program, outcome = start_idle(stage, "late")
    assert (outcome["returned"], outcome["in_front"], outcome["granted"]) == (False, False, True)
    [warning] = outcome["warnings"]
    assert "loaded already" in warning
    assert "before importing" in warning
    assert program.finish() == 0
