"""Which jobs run under MPS, and which run again after a fault. Nothing here does any I/O."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from elbowroom._config.shell.commands import OwnGpus

_ASSERT = 710  # the one error that ends only its own client's context
# No device, an invalid one, one that is busy, and the errors of MPS itself.
_REFUSALS = {46, 100, 101, 805, 806, 807, 808, 809}


def obstacle(
    gpus: Sequence[str], own: OwnGpus, *, is_exclusive: bool, is_restartable: bool, is_script: bool = False
) -> str | None:
    """Return why a job on those GPUs cannot run under a private daemon, if it cannot."""
    if is_script:
        return "a script's programs cannot be run again after a fault; write one command on each line"
    if not is_restartable:
        return "a job that is not restartable must not share the faults of others"
    if len(gpus) > 1:
        return "a job with several GPUs has them to itself"
    if own.is_unreadable or (own.variable and own.variable != "0" and not gpus[0].startswith(own.variable)):
        return "MPS would change the meaning of a line's own CUDA_VISIBLE_DEVICES; use [devices=N] instead"
    if is_exclusive:
        return "the GPU is in exclusive-process mode; start a daemon for all your jobs with NVIDIA's program"
    return None


def may_be_anothers(sticky_codes: Collection[int]) -> bool:
    """Return whether errors that ended a context are of a kind that MPS passes on to every client."""
    return any(code != _ASSERT for code in sticky_codes)


def was_refused(codes: Collection[int]) -> bool:
    """Return whether the errors of a job's driver calls suggest that MPS kept it from its GPU."""
    return not _REFUSALS.isdisjoint(codes)
