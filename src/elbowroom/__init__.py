"""Elbowroom: jobs that share a GPU wait for memory instead of crashing."""

TYPE_CHECKING = False  # `run` starts through this file, and must not wait for `typing`
if TYPE_CHECKING:
    from elbowroom._diagnose.explain import explain
    from elbowroom._executor.executor import Executor
    from elbowroom._runtime.available import available
    from elbowroom._runtime.callbacks import on_pressure
    from elbowroom._runtime.guard import guard
    from elbowroom._runtime.retry.decorator import retry_on_oom
del TYPE_CHECKING

__all__ = ["Executor", "available", "explain", "guard", "on_pressure", "retry_on_oom"]

_HOMES = {
    "Executor": "_executor.executor",
    "available": "_runtime.available",
    "explain": "_diagnose.explain",
    "guard": "_runtime.guard",
    "on_pressure": "_runtime.callbacks",
    "retry_on_oom": "_runtime.retry.decorator",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'elbowroom' has no attribute {name!r}")
    return getattr(__import__(f"elbowroom.{_HOMES[name]}", fromlist=[name]), name)


def __dir__() -> list[str]:
    return __all__
