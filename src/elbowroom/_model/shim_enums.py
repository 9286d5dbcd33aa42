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


class Residency(IntEnum):
    """Where a process's GPU memory is."""

    RESIDENT = 0
    PARKING = 1
    PARKED = 2
    RESTORING = 3
    RESTORE_FAILED = 4


class ParkBlocker(IntFlag):
    """What rules out parking, as bits."""

    NONE = 0
    UNSUPPORTED = 1
    MANAGED = 2
    SHARED = 4
    NCCL = 8
    TOOL = 16
    REFUSED = 32
    CAPTURE = 64
