"""Each GPU's memory as a bar: by job, reclaimable cache, foreign process, and free."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rich.text import Text

from elbowroom._base.sizes import size
from elbowroom._protocol.schema import ForeignUsage, GpuUsage
from elbowroom._ui.naming import one_line
from elbowroom._ui.top.palette import Palette

_CACHE, _FREE = "░", "·"


class _Part(NamedTuple):
    bytes: int
    colour: str
    fill: str = " "
    labels: tuple[str, ...] = ()  # longest first


def cells(sizes: Sequence[int], width: int) -> list[int]:
    """Divide `width` cells in proportion to the sizes. Each size above 0 gets a cell, if there are enough."""
    exact = [width * each / (sum(sizes) or 1) for each in sizes]
    counts = [max(int(share), each > 0) for share, each in zip(exact, sizes, strict=True)]
    places = range(len(sizes))
    while sum(counts) < width:
        counts[max(places, key=lambda place: exact[place] - counts[place])] += 1
    while sum(counts) > width:
        counts[max(places, key=lambda place: (min(counts[place], 2), counts[place] - exact[place]))] -= 1
    return counts


def draw(
    devices: Sequence[GpuUsage],
    names: Mapping[int, str],
    colours: Mapping[int, str],
    palette: Palette,
    width: int,
    most_lines: int,
) -> list[Text]:
    def bar(device: GpuUsage, length: int) -> Text:
        return _bar(_parts(device, names, colours, palette), max(1, length))

    lines = []
    if 4 * len(devices) - 1 <= most_lines:
        for device in devices:
            heading = Text.assemble((f"GPU {device['index']}  ", "bold"), one_line(device["name"]))
            lines += [Text(), spread(heading, _free(device, palette), width), bar(device, width)]
            lines.append(_legend([device], palette, width))
        return lines[1:]

    across = max(1, min(math.ceil(len(devices) / max(1, most_lines - 1)), width // 36))
    down, each_width = math.ceil(len(devices) / across), (width + 2) // across - 2
    digits = max(len(str(device["index"])) for device in devices)
    free_width = max(_free(device, palette, brief=across > 1).cell_len for device in devices)
    for row in range(down):
        pieces = []
        for device in devices[row::down]:
            label, free = f"GPU {device['index']:>{digits}} ", _free(device, palette, brief=across > 1)
            free.pad_left(free_width + 1 - free.cell_len)
            pieces.append(
                Text.assemble((label, "bold"), bar(device, each_width - len(label) - free.cell_len), free)
            )
        lines.append(Text("  ").join(pieces))
    return [*lines, _legend(devices, palette, width)]


def spread(left: Text, right: Text, width: int) -> Text:
    left.truncate(max(1, width - right.cell_len - 1), overflow="ellipsis", pad=True)
    return Text.assemble(left, " ", right)


def _free(device: GpuUsage, palette: Palette, *, brief: bool = False) -> Text:
    if not device["total_bytes"]:
        return Text("size unknown", palette.faint)
    rest = " free" if brief else f" of {size(device['total_bytes'])} free"
    return Text.assemble((size(device["free_bytes"] or 0), "bold"), (rest, palette.faint))


def _owner(foreign: ForeignUsage) -> str:
    if foreign["pid"] is None:
        return "unlisted"
    return f"pid {foreign['pid']}" + (f" ({one_line(foreign['user'])})" if foreign["user"] else "")


def _parts(
    device: GpuUsage, names: Mapping[int, str], colours: Mapping[int, str], palette: Palette
) -> list[_Part]:
    parts = []
    for job in device["jobs"]:
        number, colour = job["id"], colours[job["id"]]
        named = f"{number} {names.get(number, 'ended')}"
        labels = (f"{named} {size(job['bytes'])}", named, str(number))
        parts.append(_Part(job["bytes"] - job["cached_bytes"], colour, labels=labels))
        parts.append(_Part(job["cached_bytes"], colour, _CACHE))
    for foreign in device["foreign"]:
        held, brief = foreign["bytes"] or 0, _owner(foreign | {"user": None})
        parts.append(
            _Part(held, palette.foreign, labels=(f"{_owner(foreign)} {size(held)}", _owner(foreign), brief))
        )
    rest = (device["total_bytes"] or 1) - sum(part.bytes for part in parts)
    return [*parts, _Part(max(0, rest), palette.free, _FREE)]


def _bar(parts: Sequence[_Part], width: int) -> Text:
    bar = Text()
    for part, length in zip(parts, cells([part.bytes for part in parts], width), strict=True):
        if part.fill != " ":
            bar.append(part.fill * length, part.colour)
            continue
        label = next((each for each in map(Text, part.labels) if each.cell_len < length), Text())
        label.pad_left(min(1, max(0, length - label.cell_len - 1)))
        # Reversed, and not a background, so that it also shows where there are no colours.
        bar.append(label.plain + " " * (length - label.cell_len), f"reverse {part.colour}")
    return bar


def _legend(devices: Sequence[GpuUsage], palette: Palette, width: int) -> Text:
    jobs = [job for device in devices for job in device["jobs"]]
    foreign = [each for device in devices for each in device["foreign"]]
    cached_bytes = sum(job["cached_bytes"] for job in jobs)
    if not (jobs or foreign):
        return Text("Nothing holds any memory.", palette.faint)
    key = Text(style=palette.faint)
    key.append("■", palette.jobs[0]).append(f" jobs {size(sum(job['bytes'] for job in jobs) - cached_bytes)}")
    if cached_bytes:
        name = "cache" if foreign and width < 100 else "reclaimable cache"
        key.append(f"  {_CACHE}", palette.jobs[0]).append(f" {name} {size(cached_bytes)}")
    if foreign:
        sizes = [each["bytes"] for each in foreign if each["bytes"] is not None]
        key.append("  ■", palette.foreign).append(f" foreign{f' {size(sum(sizes))}' if sizes else ''}: ")
        key.append(", ".join(map(_owner, foreign)))
    return key
