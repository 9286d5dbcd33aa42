"""`hydra/launcher=elbowroom`. Every Hydra program imports this as it starts, so it imports little."""

from collections.abc import Sequence
from dataclasses import make_dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from elbowroom._config.options import TABLE

_OPTIONS = (*TABLE, "jobs", "max_gpus", "halt_after", "mps")  # of `elbowroom batch`


class ElbowroomLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        self._options = options

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self._sweep = hydra_context, task_function, config

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from elbowroom._hydra.launch import launch

        return launch(*self._sweep, dict(enumerate(job_overrides, initial_job_idx)), self._options)


_FIELDS = [("_target_", str, f"{__name__}.ElbowroomLauncher"), *((name, Any, None) for name in _OPTIONS)]
ElbowroomConf = make_dataclass("ElbowroomConf", _FIELDS)
ElbowroomConf.__module__ = __name__
ConfigStore.instance().store(
    group="hydra/launcher", name="elbowroom", node=ElbowroomConf, provider="elbowroom"
)
