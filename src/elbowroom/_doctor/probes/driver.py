"""Whether CUDA starts, and which GPUs it shows."""

from collections.abc import Iterator

from elbowroom._cuda import probe as driver


def probe() -> Iterator[dict[str, object]]:
    yield {"driver": driver.probe()._asdict()}
