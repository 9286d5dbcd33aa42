"""How to point a process at the simulated GPU. See docs/machines.md."""

from collections.abc import Sequence
from pathlib import Path

from elbowroom._platform import native

MAX_GPUS = 16  # as in native/simulator/common/gpus.h
MACHINE = "_ELBOWROOM_SIM_MACHINE"
STATE = "_ELBOWROOM_SIM_STATE"  # processes with the same value share their GPUs


def libraries(compiled_parts: Path | None = None) -> Path:
    """Return the folder with the simulated `libcuda.so.1` and `libnvidia-ml.so.1`."""
    return (compiled_parts or native.directory()) / "simulator"


def environment(gpu_bytes: Sequence[int], directory: Path) -> dict[str, str]:
    """Return the environment variables that describe the GPUs to those libraries.

    Processes that are given the same `directory` share the GPUs. It must exist, on local storage.
    Making the loader find the libraries is left to the caller.
    """
    return {
        "_ELBOWROOM_SIM_GPUS": ",".join(str(size) for size in gpu_bytes),
        # The number is the file's layout: a process of another release must not read it as its own.
        STATE: str(directory.absolute() / "simulated-gpus.2"),
        # Simulated memory costs nothing until it is written, and neither should the shim's copy of it.
        "_ELBOWROOM_SPARSE_HOST_COPY": "1",
    }
