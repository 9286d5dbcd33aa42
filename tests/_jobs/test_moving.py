"""Memory that moves in part, that overflows to host RAM, and that stays put, with real processes."""

import sys

import pytest
from support.harness import ACTOR, AT_ONCE, CONTEXT_BYTES, GIB, MIB, acting, until

from elbowroom._flight import timeline

BLOCK_BYTES = GIB // 32
IDLE = ("--idle-after", "0.5s")
ECHO = 'echo "[$_ELBOWROOM_NO_PARK]"'


@pytest.fixture(autouse=True)
def small_gpu(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "1G"


def stamped(machine, mebibytes, *flags, **options):
    return machine.holder(mebibytes, *flags, **options).tell("stamp").prints("stamped")


def memory(machine, number):
    job = machine.job(number)
    return job["gpu_bytes"], job["swapped_bytes"], job["overflow_bytes"]


def test_only_the_shortfall_is_parked(machine):
    idle = stamped(machine, 800, *IDLE)
    needy = machine.holder(300)
    machine.job(1, "parked")
    gpu_bytes, swapped_bytes, _ = memory(machine, 1)
    shortfall_bytes = 1100 * MIB + 2 * CONTEXT_BYTES - GIB
    assert shortfall_bytes <= swapped_bytes <= shortfall_bytes + 3 * BLOCK_BYTES
    assert gpu_bytes + swapped_bytes == 800 * MIB + CONTEXT_BYTES == machine.job(1)["peak_bytes"]
    assert "ON GPU SWAPPED PEAK" in " ".join(machine.elbowroom("status").succeeds().out.split())

    needy.tell("need:400").prints("took 400")
    assert swapped_bytes + 300 * MIB <= memory(machine, 1)[1] < 800 * MIB
    needy.succeeds()
    idle.tell("verify").prints("intact")
    until(lambda: memory(machine, 1) == (800 * MIB + CONTEXT_BYTES, 0, 0), machine.peek)
    idle.succeeds()
    moves = timeline.read(machine.places.flight(1)).of(timeline.Moved)
    assert swapped_bytes in [each.swapped_bytes for each in moves] and moves[-1][1:] == (0, 0)


def test_by_hand_a_partly_parked_job_gives_up_the_rest(machine):
    job = stamped(machine, 800, *IDLE)
    machine.holder(300)
    machine.job(1, "parked")
    assert (
        "800 MiB is in host RAM, and 16 MiB stays on the GPU" in machine.elbowroom("park", "1").succeeds().err
    )
    assert memory(machine, 1) == (CONTEXT_BYTES, 800 * MIB, 0)
    machine.elbowroom("cancel", "2").succeeds()
    machine.job(2, "cancelled")
    assert "800 MiB came back from host RAM" in machine.elbowroom("unpark", "1").succeeds().err
    job.tell("verify").prints("intact")


def test_a_restore_whose_room_is_seized_loses_nothing(machine):
    """Its process is stopped, so that a foreign one can take the room after the restore has been ordered."""
    job = stamped(machine, 700)
    [process] = [each for each in machine.leftovers() if each.cmdline()[:3] == [*ACTOR]]
    foreigner = machine.foreigner("open", "-").prints("opened")
    machine.elbowroom("park", "1").succeeds()
    process.suspend()
    unpark = machine.elbowroom("unpark", "1")
    job.says("is coming back")
    foreigner.tell("need:400").prints("took")
    process.resume()
    unpark.is_refused("as soon as it can", status=1)
    machine.job(1, "parked", f"pid {foreigner.pid}")
    assert memory(machine, 1) == (CONTEXT_BYTES, 700 * MIB, 0)
    foreigner.succeeds()
    job.tell("verify").prints("intact")


@pytest.mark.parametrize("block", [1, 12, 22])
def test_a_restore_that_finds_no_room_for_a_block_is_tried_again(machine, block):
    job = stamped(machine, 22 * 32, env={"_ELBOWROOM_SIM_FAIL": f"cuMemCreate:{22 + block}"})
    machine.elbowroom("park", "1").succeeds()
    machine.elbowroom("unpark", "1").succeeds()
    job.tell("verify").prints("intact")
    job.succeeds()


def test_managed_memory_stays_while_the_rest_moves(machine):
    job = stamped(machine, 400).tell("managed:100").prints("managed")
    before_bytes = memory(machine, 1)[0]
    assert "400 MiB is in host RAM" in machine.elbowroom("park", "1").succeeds().err
    assert memory(machine, 1) == (before_bytes - 400 * MIB, 400 * MIB, 0)
    machine.elbowroom("unpark", "1").succeeds()
    job.tell("verify").prints("intact")


def beside_a_parked_context(machine):
    """Returns a job that asks for what fits alone, but not beside what a job parked by hand has kept."""
    machine.holder(100)
    machine.elbowroom("park", "1").succeeds()
    return stamped(machine, 500).tell("take:500")


def test_the_last_resort_is_host_ram_until_there_is_room(machine):
    job = beside_a_parked_context(machine).prints("took 500\nstamped\ntook 500").says("host RAM")
    job.tell("stamp", "say:again").prints("again")
    gpu_bytes, _, overflow_bytes = until(lambda: (found := memory(machine, 2))[2] and found)
    assert overflow_bytes <= 2 * BLOCK_BYTES and gpu_bytes + overflow_bytes == 1000 * MIB + CONTEXT_BYTES
    assert machine.job(2)["state"] == "running"
    assert "OVERFLOW" in machine.elbowroom("status").succeeds().out

    machine.elbowroom("cancel", "1").succeeds()
    until(lambda: memory(machine, 2) == (1000 * MIB + CONTEXT_BYTES, 0, 0), machine.peek)
    job.tell("verify").prints("intact").succeeds()
    assert "was mapped from host RAM" in machine.elbowroom("report", "2", "--output", "-").succeeds().out


def test_without_host_mapping_jobs_are_parked_but_nothing_overflows(machine):
    machine.environ["_ELBOWROOM_SIM_LACKS"] = "host-mapping"
    job = beside_a_parked_context(machine)
    machine.job(2, "blocked")
    job.says("is waiting for 500 MiB")
    assert memory(machine, 2) == (500 * MIB + CONTEXT_BYTES, 0, 0)
    machine.elbowroom("cancel", "1").succeeds()
    assert "of host RAM" not in job.prints("stamped\ntook 500").succeeds().err


@pytest.mark.parametrize("lacks", ["virtual-memory", "fd-handles", "own-memory"])
def test_where_memory_cannot_move_jobs_still_wait_for_it(machine, lacks):
    machine.environ["_ELBOWROOM_SIM_LACKS"] = lacks
    first = stamped(machine, 700, *IDLE)
    machine.elbowroom("park", "1").is_refused("cannot be parked", "driver")
    second = machine.actor("need:700")
    machine.job(2, "blocked")
    first.tell("verify").prints("intact").succeeds()
    second.succeeds()


def test_a_no_park_job_is_waited_for_and_never_moved(machine):
    first = stamped(machine, 700, "--no-park", "--idle-after", "0s")
    machine.elbowroom("park", "1").is_refused("--no-park")
    assert machine.actor("need:700", flags=(*AT_ONCE, "--max-wait", "1s")).end().status == 1
    assert memory(machine, 1) == (700 * MIB + CONTEXT_BYTES, 0, 0)
    first.tell("verify").prints("intact")


def test_no_park_reaches_the_shim_from_wherever_it_is_given(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "2x1G"

    def seen(*flags, line=ECHO, **options):
        return machine.run(*AT_ONCE, *flags, "sh", "-c", line, **options).succeeds().out.strip()

    assert seen() == "[]"
    assert seen("--no-park") == seen("--num-gpus", "2") == seen(env={"ELBOWROOM_NO_PARK": "1"}) == "[1]"
    assert seen("--no-park", line=f"elbowroom run --vram 1M sh -c '{ECHO}'") == "[]"
    machine.wait(number := machine.detach(*AT_ONCE, "--no-park", "sh", "-c", ECHO))
    assert "[1]" in machine.log(number)
    for flags in ((), ("--detach",)):
        machine.batch([f"[no-park] {ECHO} > with", f"{ECHO} > without"], *AT_ONCE, *flags).succeeds()
        until(lambda: set(machine.states()) == {"finished"})
        assert [(machine.work / name).read_text() for name in ("with", "without")] == ["[1]\n", "[]\n"]
        (machine.work / "with").unlink()


def test_a_standalone_process_follows_the_no_park_setting(machine):
    machine.status()
    program = f"import elbowroom; elbowroom.guard(); exec(open({ACTOR[-1]!r}).read())"
    machine.spawn(sys.executable, "-c", program, "need:100", "-", env={"ELBOWROOM_NO_PARK": "1"}).prints(
        "took"
    )
    machine.job(1, "running")
    machine.elbowroom("park", "1").is_refused("--no-park")


def test_available_leaves_out_the_room_that_overflow_will_take(machine):
    machine.holder(100)
    machine.elbowroom("park", "1").succeeds()
    ask = "import elbowroom; print('available', elbowroom.available(), flush=True)"
    program = f"exec(open({ACTOR[-1]!r}).read()); {ask}"
    machine.run(*AT_ONCE, "--", sys.executable, "-c", program, "need:1000").prints("available 0\n")


def test_a_job_whose_gpu_process_alone_is_stopped_counts_as_stopped(machine):
    holder = machine.holder(700)
    [process] = [each for each in machine.leftovers() if each.cmdline()[:3] == list(ACTOR)]
    process.suspend()
    machine.job(1, "running", "stopped")
    machine.elbowroom("park", "1").is_refused("it is stopped")
    needy = machine.actor("need:500").says("stopped")
    assert "It goes on by itself" not in needy.err
    process.resume()
    holder.succeeds()
    needy.succeeds()


def test_a_job_with_nothing_to_move_is_not_said_to_be_in_host_ram(machine):
    job = machine.holder(1)
    machine.elbowroom("park", "1").succeeds()
    machine.job(1, "parked", "none of its memory could move")
    assert "host RAM" not in job.says("None of its memory can move").err


def test_parking_a_job_of_several_processes_by_hand_is_announced_once(machine):
    worker = acting("need:100", "await:done", "work:0.01")
    job = machine.run(*AT_ONCE, "--", "bash", "-c", f"{worker} & {worker} & {worker} & wait")
    until(lambda: job.out.count("took 100") == 3)
    machine.elbowroom("park", "1").succeeds()
    machine.elbowroom("unpark", "1").succeeds()
    machine.touch("done")
    assert job.succeeds().err.count("is being parked") == job.err.count("is coming back") == 1
    assert "About 300 MiB" in job.err
