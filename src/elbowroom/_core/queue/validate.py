"""Turns a request into a job's `Spec`, or refuses it before anything starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from elbowroom._base.errors import Refusal
from elbowroom._core import reasons
from elbowroom._core.state import Card, State
from elbowroom._model.events import Spec


def visible_cards(in_cuda_order: Sequence[Card], variable: str | None) -> list[Card]:
    """The cards that CUDA_VISIBLE_DEVICES leaves. Like CUDA, stop at the first entry that names none."""
    if variable is None:
        return list(in_cuda_order)
    cards: list[Card] = []
    for entry in map(str.strip, variable.split(",")):
        if entry.startswith("MIG-"):
            raise Refusal(
                "CUDA_VISIBLE_DEVICES names a MIG instance, which Elbowroom cannot govern; run without it"
            )
        if entry.isascii() and entry.isdigit() and len(entry) < 9:
            found = list(in_cuda_order[int(entry) : int(entry) + 1])
        else:
            found = [
                card for card in in_cuda_order if entry.startswith("GPU-") and card.uuid.startswith(entry)
            ]
        if len(found) != 1 or any(card is found[0] for card in cards):
            break
        cards += found
    return cards


def resolve(
    state: State,
    spec: Spec,
    *,
    cuda_order: Sequence[str],
    variable: str | None,
    devices: Sequence[int] | None,
    num_gpus: int | None,
    ram_fraction: float,
    is_pinned: bool = False,
) -> Spec:
    """If `is_pinned`, the command sets `variable` itself: it is no choice of cards, but those it will use."""
    parent = state.running.get(spec.parent) if spec.parent is not None else None
    ordered = [state.cards[uuid] for uuid in cuda_order if uuid in state.cards]
    cards = visible_cards(ordered, variable) if num_gpus != 0 and ordered else []
    if parent:
        cards = [card for card in cards if card.uuid in parent.cards]
    if parent and ordered and not parent.cards:
        if num_gpus or devices or spec.declares_vram:
            raise Refusal(
                f"a GPU was asked for inside {reasons.title(parent)}, which has none; give that job one"
            )
    elif not cards and num_gpus != 0:
        hidden_on_purpose = variable is not None and variable.strip() in ("", "-1", "none", "NoDevFiles")
        if num_gpus or devices or spec.declares_vram or (ordered and not hidden_on_purpose):
            raise Refusal(_no_gpu(bool(ordered), variable))
    count = 0 if not cards else num_gpus or (len(cards) if is_pinned else 1)
    if is_pinned and cards:
        cards = cards[:count]
        _refuse_outside(cards, devices)
        devices = None
    spec = replace(
        spec,
        num_gpus=count,
        allowed=tuple(card.uuid for card in _narrow(state, spec, cards, devices, count)),
        ram_bytes=spec.ram_bytes or int(ram_fraction * state.host.total_bytes),
        parent=parent.id if parent else None,
        # What a command takes on one GPU says little of what it takes on none, or on four.
        exact_key=f"{count}:command:{spec.exact_key}",
        family_key=f"{count}:family:{spec.family_key}",
    )
    if spec.ram_bytes > state.host.total_bytes:
        most = reasons.size(state.host.total_bytes)
        asked = reasons.size(spec.ram_bytes)
        raise Refusal(f"--ram {asked} is more than the {most} that jobs may use here; ask for less")
    if spec.batch_gpus and count > spec.batch_gpus:
        raise Refusal(f"it needs {count} GPUs, but --max-gpus is {spec.batch_gpus}; raise that")
    return spec


def _refuse_outside(pinned: list[Card], devices: Sequence[int] | None) -> None:
    for card in pinned:
        if devices and card.reading.index not in devices:
            raise Refusal(
                f"the command's CUDA_VISIBLE_DEVICES names {reasons.gpu(card)}, which --devices leaves out;"
                " drop one of the two"
            )


def _no_gpu(machine_has_one: bool, variable: str | None) -> str:
    if not machine_has_one:
        return (
            "a GPU was asked for, but this machine has no NVIDIA GPU;"
            " leave out --vram, --num-gpus and --devices"
        )
    return f"CUDA_VISIBLE_DEVICES={variable!r} leaves no GPU to use; change or unset it, or pass --num-gpus 0"


def _narrow(
    state: State, spec: Spec, cards: list[Card], devices: Sequence[int] | None, count: int
) -> list[Card]:
    if not count:
        return []
    within = " to this job" if spec.parent in state.running else ""
    if devices:
        indices = [card.reading.index for card in cards]
        if missing := [index for index in devices if index not in indices]:
            there = ", ".join(map(str, sorted(indices)))
            raise Refusal(
                f"--devices names GPU {missing[0]}, which is not available{within}; choose from {there}"
            )
        cards = [cards[indices.index(index)] for index in devices]
    if len(cards) < count:
        raise Refusal(f"--num-gpus {count} is more than the {len(cards)} available{within}; ask for fewer")
    usable = [card for card in cards if card.reading.mode not in ("prohibited", "mig")]
    if len(usable) < count:
        closed = next(card for card in cards if card.reading.mode in ("prohibited", "mig"))
        why = (
            "is split by MIG, which Elbowroom cannot govern"
            if closed.reading.mode == "mig"
            else "has compute prohibited"
        )
        raise Refusal(f"{reasons.gpu(closed)} {why}; use another GPU, or ask the machine's administrator")
    large = [card for card in usable if card.total_bytes >= spec.vram_bytes]
    if len(large) < count:
        most = reasons.size(sorted(card.total_bytes for card in usable)[-count])
        which = "any GPU has" if count == 1 else f"each of {count} GPUs has"
        raise Refusal(
            f"--vram {reasons.size(spec.vram_bytes)} is more than {which} (at most {most}); ask for less"
        )
    return large
