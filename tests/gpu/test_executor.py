"""The Executor and its handles with real frameworks. programs/executing.py has the checks.

Starting a framework is slow, so each runs all of its checks in one process, and each test judges one answer.
"""

import functools
import json
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from harness import GIB, START_TIMEOUT_S, StepFailed

pytestmark = pytest.mark.gpu

PROGRAM = Path(__file__).parent / "programs" / "executing.py"
EXAMPLES = Path(__file__).parents[2] / "examples"
WAITING = (
    "tasks_that_change_their_input_and_grow_in_steps_are_called_once",
    "a_failed_allocation_waits_for_a_task_to_end",
    "sizes_that_the_arguments_do_not_show_all_finish",
)
IN_THE_SHIM = (*WAITING, "a_librarys_own_allocation_waits_in_the_shim")
COMMON = (
    *WAITING,
    "no_attempt_is_repeated_on_a_changed_array",
    "a_handle_that_is_misused_is_an_error",
    "fifty_svds_in_a_gibibyte",
    "four_threads_that_each_need_thirty_percent",
    "an_input_from_the_callers_stream_is_complete",
    "a_result_is_not_reused_while_the_caller_reads_it",
    "a_size_is_learned_and_the_programs_peak_is_kept",
    "what_does_not_fit_is_split_or_explained",
    "handles_survive_every_shelf",
    "a_handle_freed_before_its_copy_has_run_harms_nothing",
    "snapshots_are_never_torn",
    "a_merge_of_the_users_own_keeps_every_value",
)
LAST = "a_destroyed_context_fails_the_queue"
CHECKS = {
    "cupy": (*COMMON, "managed_memory_is_advised", LAST),
    "torch": (*COMMON, "backward_passes_wait_for_each_other", LAST),
    "cupy+guard": IN_THE_SHIM,
    "torch+guard": IN_THE_SHIM,
    "jax": ("jax_is_calibrated",),
}


def require(library):
    library = library.partition("+")[0]
    if not find_spec("jax_plugins" if library == "jax" else library):
        pytest.skip(f"{library} is not installed for the GPU")


@pytest.fixture(scope="module")
def answers(open_stage):
    @functools.cache
    def run(library):
        with open_stage() as stage:
            share = f"{4 * GIB / stage.gpu.total_bytes:.3f}"
            name, _, guard = library.partition("+")
            command = [sys.executable, PROGRAM, name, *CHECKS[library]]
            program = stage.start(name, command, XLA_PYTHON_CLIENT_MEM_FRACTION=share, WITH_GUARD=guard)
            found = {}
            try:
                for name in CHECKS[library]:
                    found[name] = json.loads(program.expect("checked", START_TIMEOUT_S + 15))
            except StepFailed as error:
                found["rest"] = {"failure": f"{error}\n{program.transcript()}"}
            return found

    return run


@pytest.mark.parametrize(("library", "check"), [(name, each) for name in CHECKS for each in CHECKS[name]])
def test_check(answers, library, check):
    require(library)
    answer = answers(library).get(check) or answers(library)["rest"]
    print(answer)
    assert answer["failure"] is None, answer["failure"]


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.xdist_group("examples")
def test_the_tiled_examples_are_right_on_four_times_the_budget(stage, library):
    require(library)
    flags = ("--library", library, "--memory", "256M")
    programs = [
        stage.start(path.stem, [sys.executable, path, *flags]) for path in EXAMPLES.glob("tiled_*.py")
    ]
    assert len(programs) == 2
    for program in programs:
        assert float(program.expect("relative", START_TIMEOUT_S).removeprefix("error")) < 1e-4
        assert program.finish() == 0
