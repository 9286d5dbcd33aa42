"""What a process needs to know to judge its own requests if the governor dies."""

from __future__ import annotations

from elbowroom._core.state import Card, Process, State


def ceiling(state: State, process: Process, card: Card) -> int:
    """The most that its explicit allocations could come to, once every other holder but displays had gone."""
    others = sum(other.held(card.uuid) for other in state.processes.values() if other is not process)
    return (
        process.reading.holdings[card.uuid].bytes + card.reading.free_bytes + card.releasable_bytes + others
    )
