"""The list of jobs, and the two screens that keys open over it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual import events, message
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.geometry import Region, Size
from textual.screen import ModalScreen, Screen
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widgets import Footer, Static

from elbowroom._ui.top.rows import Line

_FAR = 1 << 30


class Lines(Static):
    """Lines of text, repainted only when they change, since `top` may be open over a slow connection."""

    def __init__(self) -> None:
        super().__init__(classes="inset")
        self._shown: Text | None = None

    def show(self, lines: Sequence[Text], width: int) -> None:
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        if (text := Text("\n").join(lines)) != self._shown:
            self._shown = text
            self.update(text)


class JobList(ScrollView, can_focus=True):
    """The table of jobs. The cursor follows its job when rows move, so a key never acts on another."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", f"move({-_FAR})", show=False),
        Binding("end", f"move({_FAR})", show=False),
    ]

    class Moved(message.Message):
        pass

    def __init__(self) -> None:
        super().__init__()
        self.chosen: int | None = None
        self._was_moved = False
        self._lines: Sequence[Line] = ()
        self._highlight = Style()

    def show(self, lines: Sequence[Line], highlight: str) -> None:
        before, old_lines, old_look = self._cursor_rows(), self._lines, (self.chosen, self._highlight)
        self._lines, self._highlight = lines, Style(bgcolor=highlight)
        self.virtual_size = Size(0, len(lines))
        # Left alone overnight, the screen stays at the top and does not follow the first job down the list.
        if not self._was_moved or self.chosen not in self._jobs():
            self.chosen = next(iter(self._jobs()), None)
        if self._cursor_rows() != before:
            self.call_after_refresh(self._reveal)
        if (self.chosen, self._highlight) != old_look or len(lines) != len(old_lines):
            self.refresh()
        for y, (old, new) in enumerate(zip(old_lines, lines, strict=False)):
            if old != new:
                self.refresh_line(y)

    def pin_cursor(self) -> None:
        self._was_moved = True

    def _jobs(self) -> list[int]:
        return list(dict.fromkeys(line.job for line in self._lines if line.job is not None))

    def _cursor_rows(self) -> list[int]:
        return [y for y, line in enumerate(self._lines) if line.job is not None and line.job == self.chosen]

    def _reveal(self) -> None:
        if rows := self._cursor_rows():
            self.scroll_to_region(Region(0, rows[0], 1, len(rows)), animate=False)

    def _choose(self, job: int) -> None:
        self.chosen, self._was_moved = job, True
        self._reveal()
        self.refresh()
        self.post_message(self.Moved())

    def action_move(self, step: int) -> None:
        if self.chosen in (jobs := self._jobs()):
            self._choose(jobs[max(0, min(jobs.index(self.chosen) + step, len(jobs) - 1))])

    def action_page(self, direction: int) -> None:
        self.action_move(direction * max(1, self.size.height - 2))

    def on_click(self, event: events.Click) -> None:
        y = event.y + self.scroll_offset.y
        if y < len(self._lines) and (job := self._lines[y].job) is not None:
            self._choose(job)

    def render_line(self, y: int) -> Strip:
        y, width = y + self.scroll_offset.y, self.scrollable_content_region.width
        job, text = self._lines[y] if y < len(self._lines) else Line(None, Text())
        is_chosen = job is not None and job == self.chosen
        text = Text.assemble("▌" if is_chosen else " ", text)
        text.truncate(max(1, width), overflow="ellipsis", pad=True)
        style = self.rich_style + self._highlight if is_chosen else self.rich_style
        return Strip(text.render(self.app.console)).apply_style(style)


class Pager(Screen[None]):
    """Text that is read again every second. One that `follows` stays at its end, until scrolled up."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss", "Back")]

    def __init__(self, heading: str, read: Callable[[], str], *, follows: bool) -> None:
        super().__init__()
        self._heading, self._read, self._follows = heading, read, follows
        self._scroller, self._body = VerticalScroll(), Static(classes="inset")
        self.text = ""

    def compose(self) -> ComposeResult:
        yield Static(Text(self._heading), classes="heading")
        with self._scroller:
            yield self._body
        yield Footer()

    def on_mount(self) -> None:
        self._scroller.anchor(self._follows)
        self.read_again()
        self.set_interval(1, self.read_again)

    def read_again(self) -> None:
        if (text := self._read()) == self.text:
            return
        was_at_end = self._scroller.scroll_y >= self._scroller.max_scroll_y
        if self._follows and not was_at_end:  # only a log's end is held, so it would slide under the reader
            return
        self.text = text
        self._body.update(Text(text))


class Question(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", show=False),
        Binding("n,escape,q", "dismiss(False)", show=False),
    ]

    def __init__(self, question: str, subject: str) -> None:
        super().__init__()
        self._text = Text.assemble(
            (question, "bold"), f"\n{subject}\n\n", ("y", "bold"), " yes   ", ("n", "bold"), " no"
        )

    def compose(self) -> ComposeResult:
        yield Static(self._text)
