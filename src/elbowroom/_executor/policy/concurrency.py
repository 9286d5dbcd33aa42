"""How many tasks are worth running at once on one device, memory apart."""

from __future__ import annotations

_FIRST_STALL_SECONDS, _LONGEST_STALL_SECONDS = 0.008, 1.0
_WINDOW_SECONDS = 0.02
_WORTHWHILE_GAIN = 1.1
_TINY_SECONDS = 30e-6  # handing out such a task takes as long as running it, and needs the GIL
_FIRST_HOLD_WINDOWS, _LONGEST_HOLD_WINDOWS = 2, 256
_SUCCESSES_PER_PLACE = 8
_ROUNDS_WORTH_A_TRIAL = 4
_SHARE_TO_COME = 0.25  # of the tasks so far: a queue that is fed as it drains never looks long


class Concurrency:
    """A limit on running tasks, in `value`, that is tuned by their throughput.

    It doubles when nothing finishes, since the tasks may be waiting for each other. Otherwise it doubles or
    halves on trial, and keeps the higher of the two only if clearly more tasks finish each second.
    """

    def __init__(self, most: int) -> None:
        self.most, self.value = most, 1
        self._wanted, self._ceiling, self._successes = 1, most, 0
        self._typical_seconds, self._stall_seconds = 0.0, _FIRST_STALL_SECONDS
        self._progress_at = self._window_at = 0.0
        self._backed_up_at, self._most_queued = -_WINDOW_SECONDS, 0
        self._finished, self._spent_seconds, self._ever_finished = 0, 0.0, 0
        self._was_backed_up = self._has_run_dry = self._tries_fewer = False
        self._leftovers = 0  # tasks that began when it was wider, and say nothing of the present
        self._trial_from, self._rate = 0, 0.0
        self._hold_windows, self._next_hold_windows = 0, _FIRST_HOLD_WINDOWS

    def finish(self, now: float, seconds: float) -> None:
        is_first = self._was_backed_up and not self._typical_seconds
        if is_first and min(seconds, now - self._progress_at) >= self._patience_seconds():
            # No tick saw this stall: a first call's allocations can hold up whoever reads the memory.
            self._unstall(now)
        self._finished += 1
        self._ever_finished += 1
        self._spent_seconds += seconds
        if self._leftovers:
            self._leftovers -= 1
            self._open_window(now)
        self._progress_at, self._stall_seconds = now, _FIRST_STALL_SECONDS
        self._typical_seconds = seconds if seconds > self._typical_seconds else 0.9 * self._typical_seconds
        if self._ceiling < self.most:
            self._successes += 1
            if self._successes >= _SUCCESSES_PER_PLACE * self._ceiling:
                self._set_ceiling(self._ceiling + 1)

    def note_progress(self, now: float) -> None:
        """Count no stall: the workers are warming up or waiting for the GIL, and more would not help."""
        self._progress_at = now

    def suspend(self, now: float) -> None:
        """Discard the current measurement, since tasks are being kept back on purpose."""
        self.note_progress(now)
        self._open_window(now)

    def reset_for_new_function(self) -> None:
        self._typical_seconds, self._hold_windows = 0.0, 0

    def back_off(self, concurrent_tasks: int) -> None:
        """Lower the ceiling, after a task ran out of memory among so many. Repeating it changes nothing."""
        if concurrent_tasks > 1:
            self._set_ceiling(min(self._ceiling, max(concurrent_tasks * 3 // 4, 1)))

    def tick(self, now: float, queued: int) -> None:
        """Adjust the limit. A queue that empties now and then, as a bounded map's does, is still measured."""
        was_backed_up, self._was_backed_up = self._was_backed_up, queued > 0
        is_flowing = was_backed_up or now - self._backed_up_at < _WINDOW_SECONDS
        if queued:
            self._backed_up_at, self._most_queued = now, max(self._most_queued, queued)
        if not (queued and was_backed_up):
            self._progress_at, self._has_run_dry = now, True
        if not is_flowing:
            self._open_window(now)
        elif now - self._progress_at >= self._patience_seconds():
            self._unstall(now)
        elif now - self._window_at >= _WINDOW_SECONDS and self._finished >= 2 * self.value:
            self._compare_rates(self._finished / (now - self._window_at), queued)
            self._open_window(now)

    def _patience_seconds(self) -> float:
        least_seconds = _LONGEST_STALL_SECONDS if self._ceiling <= self._wanted else self._stall_seconds
        return max(least_seconds, 3 * self._typical_seconds)

    def _unstall(self, now: float) -> None:
        if self._ceiling <= self._wanted:
            self._set_ceiling(min(self.most, self._ceiling + 1))
        self._want(2 * self.value)
        self._progress_at, self._trial_from = now, 0
        self._stall_seconds = min(_LONGEST_STALL_SECONDS, 1.5 * self._stall_seconds)
        self._open_window(now)

    def _compare_rates(self, rate: float, queued: int) -> None:
        before, self._trial_from = self._trial_from, 0
        if self._spent_seconds < _TINY_SECONDS * self._finished:
            self._want(max(1, self.value // 2))
        elif before and rate < self._rate * (
            _WORTHWHILE_GAIN if self.value > before else 1 / _WORTHWHILE_GAIN
        ):
            self._tries_fewer = self.value > before
            if not self._tries_fewer and before >= self._ceiling:  # only fewer can be tried, at a cost
                self._next_hold_windows *= 8
            self._want(before)
            self._hold()
        elif self._hold_windows and rate > self._rate / 4:  # a far lower rate means different tasks
            self._hold_windows -= 1
        else:
            if before or self._hold_windows:
                self._hold_windows, self._next_hold_windows = 0, _FIRST_HOLD_WINDOWS
            self._try_another(rate, queued, has_gained=bool(before))

    def _try_another(self, rate: float, queued: int, *, has_gained: bool) -> None:
        """Begin a trial: in the same direction after a gain, and of fewer only if the queue is long."""
        may_add = self.value < self._ceiling and (self._most_queued >= self.value or not self._has_run_dry)
        to_come = max(queued, _SHARE_TO_COME * self._ever_finished)
        may_drop = self.value > 1 and to_come >= _ROUNDS_WORTH_A_TRIAL * self.value
        if has_gained:
            may_add, may_drop = may_add and not self._tries_fewer, may_drop and self._tries_fewer
        self._rate = rate
        if may_add or may_drop:
            self._tries_fewer = may_drop and (self._tries_fewer or not may_add)
            self._trial_from = self.value
            self._want(self.value // 2 if self._tries_fewer else 2 * self.value)
        elif has_gained:
            self._hold()

    def _hold(self) -> None:
        self._hold_windows = min(_LONGEST_HOLD_WINDOWS, self._next_hold_windows)
        self._next_hold_windows = 4 * self._hold_windows

    def _open_window(self, now: float) -> None:
        self._window_at, self._finished, self._spent_seconds = now, 0, 0.0
        self._has_run_dry, self._most_queued = False, 0

    def _want(self, value: int) -> None:
        self._wanted = min(value, self.most)
        before, self.value = self.value, min(self._wanted, self._ceiling)
        if self.value < before:
            self._leftovers = before

    def _set_ceiling(self, ceiling: int) -> None:
        self._ceiling, self._successes = ceiling, 0
        self._want(self._wanted)
