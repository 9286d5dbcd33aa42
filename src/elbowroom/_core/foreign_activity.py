"""Tells whether the processes outside Elbowroom on a card are idle, and so what not to expect of them.

NVML may not list them at all. The evidence is their total memory, and the card's utilisation while none of
our own processes is at work.
"""

from __future__ import annotations

from elbowroom._core.state import BUSY_SECONDS, GIB, NEVER, Card, State

IDLE_SECONDS = 60.0
DESKTOP_SECONDS = 5.0  # NVML averages utilisation over as much as a second
LARGE_DESKTOP_SECONDS = 300.0
MOST_DESKTOP_BYTES = 2 * GIB
BUSY_PERCENT = 3
BUSY_DESKTOP_PERCENT = 25  # drawing the screen takes some


def track_idleness(state: State, card: Card) -> None:
    """Update `card.outsiders_idle_seconds`. Time in which the load may be our own does not count."""
    elapsed = 0.0 if card.sampled_at == NEVER else state.now - card.sampled_at
    card.sampled_at = state.now
    held = card.foreign_bytes + card.hidden_bytes
    is_busy = card.reading.busy_percent >= (
        BUSY_DESKTOP_PERCENT if card.reading.has_display else BUSY_PERCENT
    )
    may_be_ours = any(
        state.now - process.worked_at < BUSY_SECONDS and process.held(card.uuid)
        for process in state.processes.values()
    )
    if abs(held - card.outsiders_idle_bytes) > card.noise_bytes or (is_busy and not may_be_ours):
        card.outsiders_idle_seconds, card.outsiders_idle_bytes = 0.0, held
    elif not is_busy:
        card.outsiders_idle_seconds += elapsed


def are_idle(card: Card) -> bool:
    return card.outsiders_idle_seconds >= IDLE_SECONDS


def _unlisted_beyond_ballast(card: Card) -> int:
    if card.hidden_bytes <= card.noise_bytes:
        return 0
    return max(0, card.unlisted_bytes - max(0, card.gone_bytes - card.foreign_bytes))


def unlisted_patience(card: Card) -> float | None:
    """Return how long unlisted memory has to be idle to count as permanent, or None if it never does.

    More than a desktop takes, on a card with no display, can only be a program's, and that may end.
    """
    if not (unlisted := _unlisted_beyond_ballast(card)):
        return None
    if unlisted <= min(MOST_DESKTOP_BYTES, card.size_bytes // 4):
        return DESKTOP_SECONDS if card.reading.has_display else IDLE_SECONDS
    return LARGE_DESKTOP_SECONDS if card.reading.has_display else None


def permanent_bytes(card: Card) -> int:
    """Return the unlisted memory that is taken for a display's or the driver's, and is not waited for."""
    patience = unlisted_patience(card)
    is_permanent = patience is not None and card.outsiders_idle_seconds >= patience
    return _unlisted_beyond_ballast(card) if is_permanent else 0
