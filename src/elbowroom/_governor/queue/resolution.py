"""Resolves a submitted job against this machine's GPUs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from elbowroom._core.queue import validate
from elbowroom._core.state import State
from elbowroom._model.spec import Spec


def resolve(state: State, spec: Spec, **asked: Any) -> Spec:
    """Like `validate.resolve`, but with --overflow, a --vram beyond its largest GPU means all of that one."""
    if spec.vram_bytes and (spec.overflow_bytes or spec.overflow_fraction):
        allowed = validate.resolve(state, replace(spec, vram_bytes=1), **asked).allowed
        largest = max((state.gpus[uuid].total_bytes for uuid in allowed), default=spec.vram_bytes)
        spec = replace(spec, vram_bytes=min(spec.vram_bytes, largest))
    return validate.resolve(state, spec, **asked)
