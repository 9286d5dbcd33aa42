"""The states that a shim and its governor tell each other.

Generated from native/abi by tools/generate_abi.py. Do not edit.
"""

from enum import IntEnum, IntFlag


class RequestKind(IntEnum):
    """Why a call is waiting for the governor."""

    ASK = 1
    FAILED = 2
    REPORT = 3
    RESTORE = 4
    URGENT = 5


class Answer(IntEnum):
    """What the governor tells a waiting call."""

    NONE = 0
    GO = 1
    FAIL = 2
    HOST = 3
    FALL_BACK = 4


class Residency(IntEnum):
    """Whether a process can use its GPU memory."""

    RESIDENT = 0
    PARKING = 1
    PARKED = 2
    RESTORING = 3
    REMAPPING = 4


class OrderKind(IntEnum):
    """What the governor tells a process to do with `order_bytes`. Whole blocks move, so it may be more."""

    PARK = 0
    RESTORE = 1
    PROMOTE = 2


class OrderOutcome(IntEnum):
    """How the last order ended."""

    DONE = 0
    IGNORED = 1
    NO_ROOM = 2


class ParkBlocker(IntFlag):
    """What rules out moving any of a process's memory, as bits."""

    NONE = 0
    UNSUPPORTED = 1
    OPTED_OUT = 2
    DIRECT_ACCESS = 4
    TOOL = 8
    REFUSED = 16
    CAPTURE = 32
    SEVERAL_GPUS = 64
