"""What a governor is started with. Its supervisors get the same, so that they can start a successor."""

from __future__ import annotations

import json
from typing import NamedTuple

from elbowroom._config.options import Options
from elbowroom._config.settings import Settings
from elbowroom._platform.paths import Places


class GovernorConfig(NamedTuple):
    places: Places
    settings: Settings

    def encode(self) -> str:
        settings = self.settings
        return json.dumps(
            {
                "places": self.places,
                "capacity_bytes": settings.capacity_bytes,
                "simulated_gpus": settings.simulated_gpus,
                "keep_seconds": settings.keep_seconds,
            }
        )


def decode(text: str) -> GovernorConfig:
    """Parse what `encode` wrote, in this release or an earlier one."""
    fields = json.loads(text)
    settings = Settings(
        Options(), fields["capacity_bytes"], tuple(fields["simulated_gpus"]), {}, fields["keep_seconds"]
    )
    return GovernorConfig(Places(*fields["places"]), settings)
