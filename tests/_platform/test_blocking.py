"""What /proc says of who is blocked on whom, with real processes."""

import os
import subprocess
import sys

import pytest
from support.harness import until

from elbowroom._platform import blocking


@pytest.fixture
def start():
    started = []

    def spawn(*argv, **streams):
        started.append(subprocess.Popen(argv, **{"stdin": subprocess.DEVNULL} | streams))
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(params=["with the descriptor", "under Yama"])
def blockers(request, monkeypatch):
    if request.param == "under Yama":
        monkeypatch.setattr(blocking, "_first_argument", lambda pid: -1)

    def find(process, *others):
        until(lambda: "pipe_" in blocking._wait_channel(process.pid))
        return blocking.Snapshot(each.pid for each in (process, *others)).blockers(process.pid)

    return find


def test_a_writer_is_blocked_on_its_reader_and_not_on_its_own_writer(start, blockers):
    before = start("sleep", "600", stdout=subprocess.PIPE)
    writer = start("yes", stdin=before.stdout, stdout=subprocess.PIPE)
    reader = start("sleep", "600", stdin=writer.stdout)
    assert blockers(writer, before, reader) == {reader.pid}


def test_a_reader_is_blocked_on_its_writer_and_not_on_its_own_reader(start, blockers):
    writer = start("sleep", "600", stdout=subprocess.PIPE)
    reader = start("cat", stdin=writer.stdout, stdout=subprocess.PIPE)
    after = start("sleep", "600", stdin=reader.stdout)
    assert blockers(reader, writer, after) == {writer.pid}


def test_a_process_that_reads_a_pipe_of_its_own_is_not_blocked_on_its_stdin(start, blockers):
    writer = start("sleep", "600", stdout=subprocess.PIPE)
    reader = start(sys.executable, "-c", "import os; os.read(os.pipe()[0], 1)", stdin=writer.stdout)
    assert blockers(reader, writer) == set()


def test_the_workers_of_a_queue_are_not_blocked_on_each_other(start, blockers):
    ends = os.pipe()
    code = f"import os; os.read({ends[0]}, 1)"
    first, second = (start(sys.executable, "-c", code, pass_fds=ends) for _ in range(2))
    for end in ends:
        os.close(end)
    assert blockers(first, second) == set()
    assert blocking.Snapshot([first.pid, second.pid]).pipe_peers([first.pid]).isdisjoint([second.pid])


def test_a_process_that_has_gone_is_blocked_on_nobody(start):
    gone = start("true")
    gone.wait()
    assert blocking.Snapshot(blocking.in_sessions_of([os.getpid(), gone.pid])).blockers(gone.pid) == set()
