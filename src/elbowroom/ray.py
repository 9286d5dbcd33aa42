"""Ray tasks, Tune trials and an Executor that share a cluster's GPUs by the bytes they use."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

try:
    import ray as _ray
except ModuleNotFoundError as _error:
    if _error.name != "ray":
        raise
    from elbowroom._ray.connection import NO_RAY as _NO_RAY

    raise ModuleNotFoundError(_NO_RAY, name="ray") from None

from elbowroom._ray.executor import Executor
from elbowroom._ray.lazy_import import governed as _governed
from elbowroom._ray.leases import SLIVER as _SLIVER

__all__ = ["Executor", "remote", "with_resources"]


def remote(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """`ray.remote` for a function that uses a GPU. Each call is a job of its node's governor.

    It takes Ray's options. With `num_gpus` left out, 1 or a fraction, as many calls share a GPU as fit.
    """
    if function is None:
        return lambda function: remote(function, **options)
    defaults = {"max_calls": 1, "scheduling_strategy": "SPREAD"}
    return _ray.remote(**defaults | options | {"num_gpus": _share(options.get("num_gpus"))})(
        _governed(function)
    )


def with_resources(trainable: Callable[..., Any], resources: Mapping[str, float] | None = None) -> Any:
    """`tune.with_resources` for a training function. Each trial is a job of its node's governor."""
    from ray import tune

    if not isinstance(resources, Mapping | None):
        raise TypeError(f"resources must be a dictionary such as {{'cpu': 2, 'gpu': 1}}, not {resources!r}")
    wanted = {name.upper() if name in ("cpu", "gpu") else name: n for name, n in (resources or {}).items()}
    return tune.with_resources(_governed(trainable), {"CPU": 1, **wanted, "GPU": _share(wanted.get("GPU"))})


def _share(num_gpus: float | None) -> float:
    return _SLIVER if num_gpus is None or 0 < num_gpus <= 1 else num_gpus
