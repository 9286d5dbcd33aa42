"""Makes an exception let go of the tensors in its frames, and still say where it came from.

`traceback.clear_frames` is not enough. A cleared frame keeps its function, and so all that a closure or
a comprehension captured, and clearing one that belongs to a suspended generator closes the generator.
"""

from __future__ import annotations

import ast
import dis
import traceback
from types import CodeType, FrameType, FunctionType, TracebackType

from elbowroom._runtime.oom import related


def _blank_generator() -> CodeType:
    """Return a generator's code with no columns, which a traceback would underline in another's line."""
    tree = ast.parse("def blank(): yield")
    for node in ast.walk(tree):
        vars(node).update(col_offset=-1, end_col_offset=-1)
    return next(each for each in compile(tree, "", "exec").co_consts if isinstance(each, CodeType))


_BLANK = _blank_generator()
_AT_YIELD = next(each.offset for each in dis.get_instructions(_BLANK) if each.opname == "YIELD_VALUE")


def release(error: BaseException, outside: BaseException | None = None) -> None:
    """Swap each frame of the error, and of those chained to it, for an empty one with its file and line."""
    for each in related(error, outside):
        copy = None
        for frame, line in reversed(list(traceback.walk_tb(each.__traceback__))):
            line = max(line or 0, 0)  # compiled code may have none
            copy = TracebackType(copy, _empty_frame(frame, line), _AT_YIELD, line)
        BaseException.with_traceback(each, copy)  # a frozen dataclass would refuse an assignment


def add_note(error: BaseException, text: str) -> None:
    """Add a line to the error's traceback, once, as `BaseException.add_note` does from Python 3.11."""
    if (note := f"elbowroom: {text}") not in (notes := vars(error).setdefault("__notes__", [])):
        notes.append(note)


def _empty_frame(frame: FrameType, line: int) -> FrameType:
    """Return an empty frame at the same line. It is a generator's, as only that has no link to a caller."""
    code = _BLANK.replace(
        co_filename=frame.f_code.co_filename, co_name=frame.f_code.co_name, co_firstlineno=line
    )
    to_find_the_source: dict[str, object] = {
        name: frame.f_globals[name] for name in ("__name__", "__loader__") if name in frame.f_globals
    }
    blank: FrameType = FunctionType(code, to_find_the_source)().gi_frame
    return blank
