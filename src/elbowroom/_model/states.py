"""The kinds and states of jobs. These strings are stored, and the states are public in the JSON."""

from typing import Literal

JobKind = Literal["job", "guest", "batch"]  # a "guest" is a standalone process
LiveState = Literal["queued", "running", "blocked", "parked"]
EndState = Literal["finished", "failed", "cancelled", "lost"]
JobState = LiveState | EndState

FAILED = ("failed", "lost")
