"""Where the compiled parts are, and the folder of links through which a job finds the shim."""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import elbowroom
from elbowroom._base.errors import UserError
from elbowroom._platform.paths import Places

PRELOAD = "libelbowroom-preload.so"
JOB_VARIABLE = "_ELBOWROOM_JOB"
NO_PARK_VARIABLE = "_ELBOWROOM_NO_PARK"  # with it, the shim keeps the driver's own allocations
SHIM = "libelbowroom-shim.so"
NVML = "libnvidia-ml.so.1"
NVML_SHIM = "libelbowroom-nvml.so"
FINDER, NVML_FINDER = (
    "libelbowroom-finder.so",
    "libelbowroom-finder-nvml.so",
)  # see native/shim/CMakeLists.txt
_LOADED_BY_JOBS = (SHIM, NVML_SHIM, PRELOAD, "simulator/libcuda.so.1", "simulator/libnvidia-ml.so.1")
LINKS_PREFIX = "elbowroom-shim-"
# What to set so that a framework takes memory as it needs it, and the user's settings that forbid that.
GROW_ON_DEMAND = (
    ("XLA_PYTHON_CLIENT_PREALLOCATE", "false", ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")),
    ("TF_FORCE_GPU_ALLOW_GROWTH", "true", ()),
)


def directory() -> Path:
    # An editable install has two roots: the source tree, and site-packages with the libraries.
    for root in elbowroom.__path__:
        if (found := Path(root, "_native")).is_dir():
            return found.absolute()
    raise UserError("this copy has no compiled parts; install it with pip, on Linux, with a C compiler")


def pin(places: Places) -> None:
    """Give the jobs of a governor that is about to start a copy of the libraries that they load.

    Reinstalling the package removes or changes the originals, while jobs go on starting processes.
    """
    source = directory()
    try:
        contents = {name: (source / name).read_bytes() for name in _LOADED_BY_JOBS}
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}; install Elbowroom again") from None
    copy = Path(places.library_copies, hashlib.sha256(b"".join(contents.values())).hexdigest()[:16])
    link = Path(places.libraries)
    link.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # jobs then load the originals
        # The loader could not map the copy from a `noexec` mount, nor take a path with a colon.
        if os.statvfs(places.shared).f_flag & os.ST_NOEXEC or ":" in str(copy):
            return
        for name, data in contents.items():
            if not (copy / name).is_file() or (copy / name).read_bytes() != data:
                _write_atomically(copy / name, data)
        link.symlink_to(copy)


def _write_atomically(path: Path, data: bytes) -> None:
    """Write a file atomically, since another host that shares the home may be loading or writing it."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = path.with_name(os.urandom(8).hex())
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def pinned(places: Places) -> Path:
    """Return the copy that `pin` made or, if there is none, the package's own folder."""
    copy = Path(os.path.realpath(places.libraries))
    return copy if (copy / SHIM).is_file() else directory()


def copies_in_use(places: Places) -> set[str]:
    """Return the folders of libraries that a governor has, or has given to a job since the last boot."""
    shims = Path(places.runtime).glob(f"{LINKS_PREFIX}*/libcuda.so.1")
    return {os.path.realpath(places.libraries), *(str(each.resolve().parent) for each in shims)}


def link_targets(libraries: Path, driver: str, nvml: str | None = None) -> dict[str, Path]:
    """Return the links by which `libcuda.so.1` is the shim, and the shim's driver is `driver`.

    NVML gets the same, if there is one. `nvml` is by default the one beside the driver.
    """
    shim = libraries / SHIM
    targets = {
        "libcuda.so.1": shim,
        "libcuda.so": shim,
        "libelbowroom-driver.so": Path(driver),
        PRELOAD: libraries / PRELOAD,
    }
    real_nvml = Path(nvml) if nvml else Path(driver).with_name(NVML)
    if os.path.exists(real_nvml) and os.path.exists(libraries / NVML_SHIM):
        names = (name for name in (NVML, "libnvidia-ml.so") if os.path.exists(real_nvml.with_name(name)))
        targets |= {"libelbowroom-driver-nvml.so": real_nvml} | dict.fromkeys(names, libraries / NVML_SHIM)
    return targets


def links(runtime: str, driver: str, libraries: Path | None = None, nvml: str | None = None) -> str:
    """Make and return a folder with the links of `link_targets`."""
    targets = link_targets(libraries or directory(), driver, nvml)
    key = os.fsencode(":".join(map(str, targets.values())))
    folder = f"{runtime}/{LINKS_PREFIX}{hashlib.sha256(key).hexdigest()[:8]}"
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        for name, target in targets.items():
            with contextlib.suppress(FileExistsError):
                os.symlink(target, f"{folder}/{name}")
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}; make room there") from None
    return folder


def without_shim(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment as it was before an enclosing job put the shim in it."""
    plain = {name: value for name, value in environ.items() if name not in (JOB_VARIABLE, NO_PARK_VARIABLE)}
    for name in ("LD_LIBRARY_PATH", "LD_PRELOAD"):
        if LINKS_PREFIX in (value := plain.get(name, "")):
            entries = (value.replace(" ", ":") if name == "LD_PRELOAD" else value).split(":")
            plain[name] = ":".join(entry for entry in entries if LINKS_PREFIX not in entry)
            if not plain[name]:
                del plain[name]
    return plain


def prepend(environ: dict[str, str], name: str, entry: str) -> None:
    """Put `entry` first in a search path, and add no empty one, which would mean the current folder."""
    environ[name] = f"{entry}:{environ[name]}" if environ.get(name) else entry
