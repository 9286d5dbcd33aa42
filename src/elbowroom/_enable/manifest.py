"""What `enable` has changed and found, which `disable`, `doctor` and the next `enable` read."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from elbowroom._platform import activation

_FILE = "manifest.v1"


@dataclass
class Manifest:
    changed: list[str] = field(default_factory=list)  # the start-up files that have our lines
    created: list[str] = field(default_factory=list)  # those of them that were not there before
    drivers: dict[str, str] = field(default_factory=dict)  # the folder of the driver, by host

    def save(self, base: Path) -> None:
        activation.write(base / _FILE, json.dumps(asdict(self), indent=2).encode())


def read(base: Path) -> Manifest:
    """Return the stored manifest, or an empty one if it is missing or damaged."""
    try:
        stored = json.loads((base / _FILE).read_bytes())
        drivers = {str(host): str(driver) for host, driver in dict(stored["drivers"]).items()}
        return Manifest([*map(str, stored["changed"])], [*map(str, stored["created"])], drivers)
    except (OSError, ValueError, LookupError, TypeError):
        return Manifest()
