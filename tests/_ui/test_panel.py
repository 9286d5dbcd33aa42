"""What a batch leaves on a terminal's screen."""

import re

import pexpect
import pytest
from support.harness import ELBOWROOM, acting, held_until, until


class Screen:
    """Follows a terminal, and knows the few control sequences that the panel uses."""

    def __init__(self, terminal):
        self._terminal, self._columns, self._text = terminal, terminal.getwinsize()[1], ""

    def __repr__(self):
        return "\n".join(self.lines())

    def lines(self):
        try:
            while True:
                self._text += self._terminal.read_nonblocking(1 << 16, timeout=0)
        except (pexpect.TIMEOUT, pexpect.EOF):
            pass
        rows, row, column = [""], 0, 0
        for token in re.findall(r"\x1b\[[0-9;?]*[A-Za-z]|.", self._text, re.DOTALL):
            if token == "\n" or (column == self._columns and token.isprintable()):
                row, column = row + 1, 0
                rows += [""] * (row == len(rows))
            if token == "\r":
                column = 0
            elif token == "\x1b[A":
                row = max(0, row - 1)
            elif token == "\x1b[2K":
                rows[row] = ""
            elif token.isprintable():
                rows[row] = rows[row][:column].ljust(column) + token + rows[row][column + 1 :]
                column += 1
        return "\n".join(row.rstrip() for row in rows).rstrip().splitlines()

    def shows(self, pattern):
        until(lambda: re.search(pattern, repr(self)), self.__repr__)
        return repr(self)


def test_the_panel_shows_each_active_job_and_leaves_only_the_record(machine):
    machine.holder(6000)
    lines = [f"[vram=1M] {held_until('go')} # [bold]", f"[vram=1M] {acting('take:4000')}", "[vram=4G] true"]
    (machine.work / "jobs.txt").write_text("\n".join(lines))
    terminal = machine.terminal(ELBOWROOM, "batch", "jobs.txt", size=(24, 130))
    screen = Screen(terminal)
    screen.shows(
        r"\njob 3 +running +simulated GPU 0 +\d+ s +touch go.began.*\[bold\]"
        r"\njob 4 +blocked +simulated GPU 0 .*"
        r"\n.*0/3 +1 running, 1 blocked, 1 queued +\d+ s$"
    )
    terminal.sendintr()
    assert "0/3" not in screen.shows("0 finished, 3 cancelled")
    assert terminal.wait() == 130


@pytest.mark.parametrize("size", [(24, 30), (5, 80)])
def test_a_small_window_still_has_one_panel_with_the_count(machine, size):
    (machine.work / "jobs.txt").write_text(f"{held_until('go')} # 漢字{'x' * 200}\n" * 6)
    screen = Screen(machine.terminal(ELBOWROOM, "batch", "--vram", "1M", "jobs.txt", size=size))
    screen.shows("0/6 +6 run")
    machine.touch("go")
    assert "0/6" not in screen.shows(r"6\s*finished\.")


def test_the_panel_does_not_erase_what_the_shell_printed_during_ctrl_z(machine):
    (machine.work / "jobs.txt").write_text(f"{held_until('go')}\n" * 4)
    bash = machine.interactive_bash()
    screen = Screen(bash)
    bash.sendline("elbowroom batch --vram 1M jobs.txt")
    screen.shows("4 running")
    bash.sendcontrol("z")
    screen.shows("Stopped.*\nprompt>")
    bash.sendline("echo ke''pt; fg")
    machine.touch("go")
    assert "\nkept\n" in screen.shows(r"4 finished\.")


def test_lines_typed_at_the_terminal_are_not_drawn_over(machine):
    terminal = machine.terminal(ELBOWROOM, "batch", "-")
    screen = Screen(terminal)
    screen.shows("jobs from stdin")
    terminal.sendline("true typed")
    assert "\ntrue typed\n" in screen.shows("job 2 finished")
    terminal.sendeof()
    screen.shows(r"1 finished\.")
    assert terminal.wait() == 0
