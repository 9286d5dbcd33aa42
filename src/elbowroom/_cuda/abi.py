"""The structures that Python shares with the shim and the hooks. The headers describe each field.

Generated from native/abi by tools/generate_abi.py. Do not edit.
"""

from collections.abc import Callable
from ctypes import CFUNCTYPE, Array, c_bool, c_char, c_int, c_uint8, c_uint32, c_uint64
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

if TYPE_CHECKING:  # Structure itself would accept a misspelt field
    from _ctypes import _CData, _PyCStructType

    class Structure(_CData, metaclass=_PyCStructType): ...
else:
    from ctypes import Structure

Chars = bytes  # which is also the name of some fields
U32 = Annotated[int, c_uint32]
U64 = Annotated[int, c_uint64]
_Class = TypeVar("_Class", bound=type[Any])


def _laid_out(cls: _Class) -> _Class:
    cls._fields_ = [(name, hint.__metadata__[0]) for name, hint in cls.__annotations__.items()]
    return cls


SHARED_PAGE_MAGIC = 0x30316D6F6F72626C
MAX_GPUS = 32
MAX_REQUESTS = 64
WHERE_SIZE = 120
NOTICE_SIZE = 1024
FOLDER_SIZE = 576
RESCUE_NOTES = 16
ANSWER_BITS = 3
ORDER_BITS = 2
GrowthCallback = CFUNCTYPE(None, c_uint64)
FailureCallback = CFUNCTYPE(c_bool, c_uint64, c_int)


class SlotState(IntEnum):
    """The state of a task_slot."""

    OFF = 0
    READY = 1
    ASKED = 2
    RETRY = 3
    REFUSED = 4


@_laid_out
class PageGpu(Structure):
    """The process's use of one CUDA device ordinal."""

    uuid: Annotated[Array[c_uint8], c_uint8 * 16]
    known: U64
    bytes: U64
    movable_bytes: U64
    swapped_bytes: U64
    overflow_bytes: U64
    peak_bytes: U64
    contexts: U64
    reclaimed_bytes: U64
    reclaimed_down_to_bytes: U64
    cached: U64
    overflow_cost: U64
    own_overflow_limit: U64
    overflow_limit: U64
    most_overflow_bytes: U64
    ask_until_ns: U64
    capacity_bytes: U64
    allowance: U64
    room: U64
    room_measured_ns: U64


@_laid_out
class PageRequest(Structure):
    """One waiting call."""

    taken: U64
    question: U64
    kind: U64
    gpu: U64
    bytes: U64
    is_movable: U64
    has_fallback: U64
    since_ns: U64
    alive_ns: U64
    answer: U64
    where: Annotated[Chars, c_char * WHERE_SIZE]


@_laid_out
class RescueNote(Structure):
    """One rescue, for the flight record. The latest few are kept, each at its number modulo RESCUE_NOTES."""

    number: U64
    bytes: U64
    library: Annotated[Chars, c_char * 16]
    where: Annotated[Chars, c_char * WHERE_SIZE]


@_laid_out
class Page(Structure):
    """The whole page."""

    magic: U64
    job: U64
    futex: U32
    is_ending: U32
    worked: U64
    park_blockers: U64
    is_linked: U64
    is_kernel: U64
    residency: U64
    order_outcome: U64
    order_done: U64
    changes_begun: U64
    changes_ended: U64
    reclaims_done: U64
    rescues: U64
    spare_copy_bytes: U64
    watches_exit: U64
    exit_status: U64
    reclaims_asked: U64
    sizes_asked: U64
    usage_asked: U64
    rescues_read: U64
    heartbeat_ns: U64
    max_wait_ns: U64
    keep_copy_until_ns: U64
    wanted_copy_bytes: U64
    order_bytes: U64
    order: U64
    order_until_ns: U64
    park_reason: U64
    has_notice: U64
    notice: Annotated[Chars, c_char * NOTICE_SIZE]
    flight_folder: Annotated[Chars, c_char * FOLDER_SIZE]
    gpus: Annotated[Array[PageGpu], PageGpu * MAX_GPUS]
    requests: Annotated[Array[PageRequest], PageRequest * MAX_REQUESTS]
    rescue_notes: Annotated[Array[RescueNote], RescueNote * RESCUE_NOTES]


@_laid_out
class TaskWatch(Structure):
    """What one worker's task holds and may hold, and the callbacks of its allocator hooks."""

    held_bytes: U64
    allowed_bytes: U64
    before_growth: Annotated[Callable[[int], None], GrowthCallback]
    on_pool_growth: Annotated[Callable[[int], None], GrowthCallback]
    after_failure: Annotated[Callable[[int, int], bool], FailureCallback]


@_laid_out
class TaskSlot(Structure):
    """Where the shim posts a worker's failed call, for the Executor's monitor thread to answer."""

    state: U64
    size_bytes: U64
    heartbeat: U64
