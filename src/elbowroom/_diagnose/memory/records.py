"""Makes breakdowns from a job's flight record."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence

from elbowroom._base.oom_messages import requested_bytes
from elbowroom._diagnose.memory.analysis import Breakdown, Refusal, Surroundings, analyse
from elbowroom._flight import timeline, usage
from elbowroom._flight.notes import Call, Raised
from elbowroom._flight.timeline import Contexts, Sample, Timeline
from elbowroom._protocol import requests
from elbowroom._protocol.client import Client

_ANSWER_SECONDS = 3.0
_SAME_FAILURE_SECONDS = 2.0
_LOADER_FRAME = re.compile(  # the last is beneath a module's to() and cuda()
    r'", line \d+, in (from_pretrained|load_state_dict|load_checkpoint_in_model)$'
    r'|/(safetensors/torch|torch/serialization)\.py", line \d+, in load(_file)?$'
    r'|/torch/nn/modules/module\.py", line \d+, in _apply$',
    re.MULTILINE,
)


def of_refusal(
    observed: Timeline, notes: Sequence[usage.Note], call: Call, raised: Sequence[Raised]
) -> Breakdown | None:
    """Return what filled the GPU when that call ran out of memory, if its process left a note."""
    for note in notes:
        if note.pid == call.pid and note.at >= call.at - _SAME_FAILURE_SECONDS and note.gpus:
            unseen = Surroundings(0, call.total_bytes, 0, 0, 1, 0)
            around = _surroundings(observed, note.at).get(note.gpus[0].uuid, unseen)
            return analyse(note.gpus, around, refusal_of(call, raised, note.is_evaluating))
    return None


def refusal_of(call: Call, raised: Sequence[Raised], is_evaluating: bool) -> Refusal:
    """Of an expandable segment, the driver sees one page at a time, so the request is in PyTorch's error."""
    errors = [each.traceback for each in raised if each.pid == call.pid and each.at >= call.at]
    error = errors[-1] if errors else ""
    block_bytes = (requested_bytes(error) or 0) if call.name == "cuMemCreate" else 0
    is_in_loader = bool(_LOADER_FRAME.search(error))
    return Refusal(call.wanted_bytes, call.library, is_evaluating, block_bytes, call.where, is_in_loader)


def of_running(client: Client, job: int) -> tuple[list[Breakdown], int]:
    """Ask a job's processes. Return a breakdown for each GPU, and how many of them did not answer in time."""
    folder, asked_at = client.places.flight(job), time.time() - 0.001
    asked, deadline = client.ask(requests.AskUsage(job=job)), time.monotonic() + _ANSWER_SECONDS
    while True:
        notes = [note for note in usage.read(folder, "usage") if note.at >= asked_at]
        if len(notes) >= asked or time.monotonic() > deadline:
            break
        time.sleep(0.03)
    found = [
        analyse([each for note in notes for each in note.gpus if each.uuid == uuid], around)
        for uuid, around in _surroundings(timeline.read(folder), time.time()).items()
        if asked and around.own_bytes
    ]
    return sorted(found, key=lambda each: each.gpu), max(0, asked - len(notes))


def _surroundings(observed: Timeline, at: float) -> dict[str, Surroundings]:
    """Return the last readings before that time, by each GPU's UUID as a note has it."""
    samples = {each.uuid: each for each in observed.of(Sample) if each.at <= at + 0.01}
    contexts = {each.uuid: each for each in observed.of(Contexts) if each.at <= at + 0.01}
    found = {}
    for uuid, sample in samples.items():
        _, _, number, context_bytes, usable_bytes = contexts.get(uuid, (0, "", 0, 0, sample.total_bytes))
        others_bytes = sample.sibling_bytes + sample.foreign_bytes
        found[uuid.partition("-")[2].replace("-", "")] = Surroundings(
            sample.gpu, usable_bytes, sample.own_bytes, others_bytes, number, context_bytes
        )
    return found
