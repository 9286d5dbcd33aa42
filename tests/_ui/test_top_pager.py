"""The screen that follows a log."""

import asyncio
import time

import pytest
from _ui.scenes import screen
from support.harness import PATIENCE_SECONDS
from textual.app import App
from textual.containers import VerticalScroll

from elbowroom._ui.top.app import Top
from elbowroom._ui.top.widgets import Pager


class Reader(App):
    CSS = Top.CSS
    lines = 3

    def on_mount(self):
        self.push_screen(Pager("Log", lambda: "\n".join(map(str, range(self.lines))), follows=True))

    async def shows(self, first, last):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while [row.split()[:1] for row in screen(self).splitlines()[1:]][: last - first + 1] != [
            [str(number)] for number in range(first, last + 1)
        ]:
            assert time.monotonic() < deadline, screen(self)
            await asyncio.sleep(0.05)

    def grow(self, lines):
        self.lines = lines
        self.screen.read_again()


@pytest.mark.parametrize("is_layout_late", [False, True])
@pytest.mark.slow
def test_it_stays_at_the_end_unless_scrolled_up(monkeypatch, is_layout_late):
    if is_layout_late:  # as on a busy machine, where a refresh can come before the new text's layout
        monkeypatch.setattr(VerticalScroll, "call_after_refresh", VerticalScroll.call_next)

    async def read():
        reader = Reader()
        async with reader.run_test(size=(40, 12)) as pilot:
            await reader.shows(0, 2)
            for lines in (100, 200):
                reader.grow(lines)
                await reader.shows(lines - 10, lines - 1)
            await pilot.press("home")
            await reader.shows(0, 9)
            reader.grow(300)
            assert reader.screen.text.endswith("\n199")
            await pilot.press("end")
            await reader.shows(290, 299)

    asyncio.run(read())
