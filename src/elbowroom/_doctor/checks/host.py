"""What the machine around the GPU may do to a job."""

from __future__ import annotations

import re
from collections.abc import Iterator

from elbowroom._base.messages import some
from elbowroom._base.sizes import GIB, size
from elbowroom._doctor.facts import Facts, HostFacts, Logind
from elbowroom._doctor.findings import Finding

_ENOUGH_SHM_BYTES = GIB  # a few loader workers' batches. Docker's default is 64 MiB
_ENLARGE = "Enlarge it: `--shm-size=8g` in Docker, or an emptyDir with `medium: Memory` in Kubernetes."
_LINGER = "Run `loginctl enable-linger` once"
_DAEMONS = ("nvidia-persiste", "nv-fabricmanage", "nv-hostengine")  # as the kernel cuts their names


def check(facts: Facts) -> Iterator[Finding]:
    host = facts.host
    if host.fault:
        fix = "Look for a hung mount or directory service: see whether `ps aux` and `id` answer."
        yield Finding("host", "problem", f"A process that looked at this machine {host.fault}.", fix)
        return
    if host.is_wsl and not facts.is_simulated:
        summary = "Under WSL jobs wait before they would spill to host RAM, but are never parked."
        yield Finding(
            "host",
            "warning",
            summary,
            "Give --vram to jobs that grow late, since a deadlock ends in a spill.",
        )
    yield _shared_memory(host)
    yield _logout(facts)
    listed = {entry.pid for gpu in facts.nvml.gpus for entry in gpu.reading.listed}
    openers = [each for each in host.openers if each.pid not in listed and each.name not in _DAEMONS]
    if openers and not facts.is_simulated:
        names = some([f"pid {each.pid} ({each.name})" for each in openers])
        fix = "End them before a GPU is reset or the driver is reloaded. Monitors do no other harm."
        yield Finding("holders", "ok", f"Not listed by NVML, but with a GPU open: {names}.", fix)


def _shared_memory(host: HostFacts) -> Finding:
    if host.shm_bytes is None:
        fix = "Mount a tmpfs there with mode 1777. Until then, use num_workers=0 and NCCL_SHM_DISABLE=1."
        return Finding("shared-memory", "problem", "/dev/shm is missing, or cannot be written.", fix)
    total, free = host.shm_bytes
    if not total:
        return Finding("shared-memory", "ok", "/dev/shm has no limit.")
    summary = f"/dev/shm has {size(free)} free of {size(total)}."
    if total >= _ENOUGH_SHM_BYTES and free >= min(_ENOUGH_SHM_BYTES, total // 2):
        return Finding("shared-memory", "ok", summary)
    fix = (
        _ENLARGE if total < _ENOUGH_SHM_BYTES else "Delete what killed jobs have left: see `ls -l /dev/shm`."
    )
    return Finding("shared-memory", "warning", f"{summary} Data loaders and NCCL often need more.", fix)


def _logout(facts: Facts) -> Finding:
    host = facts.host
    if facts.slurm_job:
        summary = f"Detached jobs end with Slurm's allocation {facts.slurm_job}."
        return Finding("logout", "ok", summary, "In a batch script, end with `elbowroom wait`.")
    if re.search(r"/user@\d+\.service/", host.cgroup):
        if host.lingers:
            return Finding("logout", "ok", "Detached jobs outlive a logout, since your services linger.")
        summary = "Your last logout would kill jobs detached from here: systemd then stops your services."
        return Finding("logout", "warning", summary, f"{_LINGER}.")
    if not re.search(r"/session-[^/]+\.scope", host.cgroup):
        end = (
            "They end with the container." if host.is_container else "This is no login session of systemd's."
        )
        return Finding("logout", "ok", f"A logout does not kill detached jobs. {end}")
    # Lingering alone does not save what was started inside a session.
    escape = f"{_LINGER}, and start jobs from a shell opened with `systemd-run --user --scope bash`."
    if host.logind is None:
        return Finding(
            "logout", "skipped", "logind does not say whether a logout kills detached jobs.", escape
        )
    if _kills(host.logind, host.user):
        return Finding(
            "logout", "warning", "A logout would kill detached jobs, and tmux too: logind is set so.", escape
        )
    return Finding("logout", "ok", "A logout does not kill detached jobs: logind leaves them running.")


def _kills(logind: Logind, user: str) -> bool:
    if user in (logind.exempt or ("root",)):
        return False
    return user in logind.only if logind.only else logind.kills
