"""Downsamples a long timeline, keeping its start, its peaks, and its last moments in full."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from elbowroom._flight.timeline import Change, Entry, Health, Moved, Ram, Rescue, Sample, Xid, encode

_MOST_SPANS = 1024

# The oldest and newest entries of each span stay, and those that are highest by one of these.
_PEAKS: dict[type, tuple[Callable[[Any], int], ...]] = {
    Sample: (
        lambda sample: sample.own_bytes,
        lambda sample: sample.foreign_bytes,
        lambda sample: sample.own_bytes + sample.sibling_bytes + sample.foreign_bytes,
    ),
    Moved: (lambda moved: moved.swapped_bytes, lambda moved: moved.overflow_bytes),
    Health: (lambda health: health.celsius or 0, lambda health: len(health.throttling)),
    Ram: (lambda ram: ram.own_bytes, lambda ram: -ram.available_bytes),
    Change: (lambda change: change.state == "blocked", lambda change: change.state == "parked"),
}


def downsample(entries: Sequence[Entry], most_bytes: int) -> list[Entry]:
    """Return entries that encode to at most `most_bytes`. A quarter of that is kept for the latest."""
    sizes = {id(entry): len(encode([entry])) for entry in entries}
    split, recent_bytes = len(entries), 0
    while split and (recent_bytes := recent_bytes + sizes[id(entries[split - 1])]) <= most_bytes // 4:
        split -= 1
    spans = _MOST_SPANS
    while True:
        kept = [*_summarise(entries[:split], spans), *entries[split:]]
        excess = sum(sizes.get(id(entry)) or len(encode([entry])) for entry in kept) / most_bytes
        if excess <= 1:
            return kept
        if spans == 1:  # there are so many series that even one entry of each is too much
            return [kept[0], *entries[split:]]
        spans = max(1, int(spans / max(excess, 1.5)))


def _summarise(entries: Sequence[Entry], spans: int) -> list[Entry]:
    if not entries:
        return []
    start = min(entry.at for entry in entries)
    span_seconds = (max(entry.at for entry in entries) - start + 1) / spans
    groups: dict[object, list[int]] = defaultdict(list)
    for position, entry in enumerate(entries):
        groups[_series(entry), (entry.at - start) // span_seconds].append(position)
    kept = dict(each for group in groups.values() for each in _representatives(entries, group))
    return [kept[position] for position in sorted(kept)]


def _series(entry: Entry) -> object:
    if isinstance(entry, Rescue):
        return Rescue, entry.library, entry.place
    return (
        type(entry),
        getattr(entry, "gpu", getattr(entry, "uuid", None)),
        isinstance(entry, Xid) and entry.code,
    )


def _representatives(entries: Sequence[Entry], group: list[int]) -> Iterator[tuple[int, Entry]]:
    if rescues := [entry for position in group if isinstance(entry := entries[position], Rescue)]:
        most_bytes, times = max(each.bytes for each in rescues), sum(each.times for each in rescues)
        yield group[0], rescues[0]._replace(bytes=most_bytes, times=times)
        return
    members = [entries[position] for position in group]
    peaks = [members.index(max(members, key=key)) for key in _PEAKS.get(type(members[0]), ())]
    yield from ((group[index], members[index]) for index in {0, -1, *peaks})
