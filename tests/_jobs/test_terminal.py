"""`run` on a real pseudo-terminal, mostly under an interactive bash."""

import os
import shlex
import signal

import pexpect
import pytest
from support.harness import AT_ONCE, ELBOWROOM, LISTENER, acting, is_alive, is_stopped, until

ECHO = """sh -c 'echo pid $$ here; while read a; do echo "got $a"; done'"""


def pid_from(terminal):
    terminal.expect(r"pid (\d+) here")
    return int(terminal.match[1])


def last_status(bash):
    bash.expect_exact("prompt> ")
    bash.sendline("echo status $?.")
    bash.expect(r"status (\d+)\.")
    return int(bash.match[1])


def test_the_job_has_the_terminal(machine):
    line = "test -t 0 -a -t 1 -a -t 2 && stty size </dev/tty; read a; echo got $a"
    terminal = machine.terminal(ELBOWROOM, "run", "sh", "-c", line, size=(31, 97))
    terminal.expect_exact("31 97")
    terminal.sendline("typed")
    terminal.expect_exact("got typed")
    assert terminal.wait() == 0


def test_ctrl_c_and_a_new_window_size_arrive_once(machine):
    terminal = machine.terminal(ELBOWROOM, "run", *LISTENER)
    terminal.expect_exact("now")
    heard = []
    for act in (terminal.sendintr, lambda: terminal.setwinsize(40, 120), terminal.sendintr):
        act()
        terminal.expect(r"heard (.*?)\r")
        heard.append(terminal.match[1])
    os.kill(terminal.pid, signal.SIGRTMAX)
    terminal.expect(pexpect.EOF)
    assert heard == ["SIGINT", "SIGWINCH 120x40", "SIGINT"]
    assert "heard" not in terminal.before


def test_ctrl_z_then_bg_then_fg(machine):
    bash = machine.interactive_bash()
    bash.sendline(f"elbowroom run -- {ECHO}")
    pid = pid_from(bash)
    for word in ("once", "twice"):
        bash.sendcontrol("z")
        bash.expect_exact("Stopped")
        assert last_status(bash) == 128 + signal.SIGTSTP
        assert is_stopped(pid)
        bash.sendline("bg; wait %1")  # reading the terminal from the background stops it again
        bash.expect_exact("Stopped")
        bash.expect_exact("prompt> ")
        bash.sendline("fg")
        until(lambda: not is_stopped(pid))
        bash.sendline(word)
        bash.expect_exact(f"got {word}")
    bash.sendeof()
    assert last_status(bash) == 0


def test_a_job_that_suspends_itself_gives_the_shell_its_prompt(machine):
    """As an editor does, which reads Ctrl-Z as a key."""
    bash = machine.interactive_bash()
    bash.sendline("elbowroom run -- sh -c 'kill -TSTP $$; exit 5'")
    bash.expect_exact("Stopped")
    bash.expect_exact("prompt> ")
    bash.sendline("fg")
    assert last_status(bash) == 5


@pytest.mark.parametrize("stage", ["queued", "blocked", "running"])
def test_ctrl_c_leaves_the_shells_loop(machine, stage):
    machine.holder(6000)
    flags = "--alone" if stage == "queued" else shlex.join(AT_ONCE)
    steps = ["need:6000"] if stage == "blocked" else ["open", "-"]
    bash = machine.interactive_bash()
    bash.sendline(f"for n in 1 2; do elbowroom run {flags} -- {acting(*steps)}; done")
    bash.expect_exact({"queued": "is queued", "blocked": "by itself", "running": "opened"}[stage])
    bash.sendintr()
    assert last_status(bash) == 130
    machine.job(2, "cancelled")
    assert machine.states() == ["running", "cancelled"]


def test_closing_the_terminal_ends_the_job(machine):
    bash = machine.interactive_bash()
    bash.sendline("elbowroom run -- sh -c 'echo pid $$ here; exec sleep 600'")
    pid = pid_from(bash)
    bash.close()
    assert machine.job(1, "cancelled")["exit_code"] == 128 + signal.SIGHUP
    assert not is_alive(pid)


def test_an_interactive_shell_as_the_job_has_job_control(machine):
    bash = machine.interactive_bash()
    bash.sendline("PS1=in''ner: elbowroom run -- bash --norc --noediting -i")
    bash.expect_exact("inner:")
    bash.sendline(ECHO)
    pid = pid_from(bash)
    bash.sendintr()
    bash.expect_exact("inner:")
    assert not is_alive(pid)
    bash.sendline("exit 6")
    assert last_status(bash) == 6
