"""Times some work with a cost switched off, on, and off again, within one process."""

import time

BURST = 500  # fits in the driver's queue, so that a launch never waits for the GPU
SHORT_BURST = 50  # which gives many more rounds for their median


def time_burst(operation, synchronize, count: int = BURST) -> float:
    started = time.perf_counter()
    for _ in range(count):
        operation()
    elapsed_s = time.perf_counter() - started
    synchronize()
    return elapsed_s / count


def pair(switch, timer, seconds: float) -> list[list[float]]:
    def timed(is_on: bool) -> float:
        switch(is_on)
        return timer()

    rounds, deadline = [], time.monotonic() + seconds
    before_s = timed(False)
    while not rounds or time.monotonic() < deadline:
        rounds.append([before_s, timed(True), before_s := timed(False)])
    switch(True)
    return rounds
