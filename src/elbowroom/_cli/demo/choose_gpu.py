"""Chooses the card for the demo: a real one that nobody is using, or else a simulated one."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import NamedTuple

from elbowroom._base.errors import Refusal
from elbowroom._core.state import GIB
from elbowroom._cuda import driver_errors, probe
from elbowroom._cuda.nvml import Cards
from elbowroom._model.events import CardReading

SIMULATED_BYTES = 8 * GIB
_LEAST_BYTES = 6 * GIB  # below this, the jobs' contexts alone take too much of the card


class Venue(NamedTuple):
    description: str
    free_bytes: int
    uuid: str | None = None  # of a real card


def choose(environ: Mapping[str, str], *, simulate: bool) -> Venue:
    try:
        if simulate:
            raise Refusal("ELBOWROOM_SIMULATE is set")
        card = _idle_card(environ)
    except Refusal as why:
        return Venue(f"a simulated GPU, because {why}", SIMULATED_BYTES)
    return Venue(f"the real GPU {card.index} ({card.name})", card.free_bytes, card.uuid)


def _idle_card(environ: Mapping[str, str]) -> CardReading:
    cards = Cards()
    readings = {card.uuid: card for card in cards.read(time.monotonic(), lambda _: None, relist=True)}
    if not readings:
        raise Refusal(
            f"the real one cannot be used: {cards.fault}" if cards.fault else "this machine has no NVIDIA GPU"
        )
    found = probe.probe()  # in our own environment, so it lists only the cards that we may use
    if found.fault or found.code:
        hidden = "CUDA_VISIBLE_DEVICES" in environ and found.code == driver_errors.CUDA_NO_DEVICE
        fault = found.fault or driver_errors.of_cuda(found.code)
        raise Refusal(
            "CUDA_VISIBLE_DEVICES hides the real one" if hidden else f"the real one cannot be used: {fault}"
        )
    visible = [readings[uuid] for uuid in found.order if uuid in readings]
    idle = [card for card in visible if _is_idle(card)]
    if visible and not idle:
        raise Refusal("the real one is in use")
    for card in idle:
        if card.mode == "shared" and card.free_bytes >= _LEAST_BYTES:
            return card
    raise Refusal("the real one is too small for it, or is not set up to be shared")


def _is_idle(card: CardReading) -> bool:
    """In a container, others may show only as memory that nobody listed is using."""
    unlisted_bytes = card.used_bytes - sum(entry.bytes or 0 for entry in card.listed)
    return all(entry.display for entry in card.listed) and unlisted_bytes <= card.total_bytes // 64
