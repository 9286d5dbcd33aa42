"""Where one governor keeps its files."""

import hashlib
import os
import re
import stat
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from elbowroom._base.errors import UserError

# Local storage only, since sockets and locks are unreliable on NFS. Not TMPDIR, which differs between
# terminals, nor XDG_RUNTIME_DIR, which is removed at logout while jobs run on.
_RUNTIME_ROOTS = ("/tmp", "/dev/shm", "/var/tmp")
_MOST_STORE_PATH_BYTES = 500  # SQLite takes 512, with its journal's suffix


class Places(NamedTuple):
    shared: str  # persistent, and shared by every host that has this home
    state: str  # persistent, and this governor's own
    runtime: str  # gone at a reboot

    @property
    def socket(self) -> str:
        return f"{self.runtime}/commands"

    @property
    def notify_socket(self) -> str:
        """The datagram socket on which the shim notifies the governor."""
        return f"{self.runtime}/notify_socket"

    @property
    def libraries(self) -> str:
        """A link to the copy of the compiled parts that this governor's jobs load."""
        return f"{self.runtime}/libraries"

    @property
    def library_copies(self) -> str:
        return f"{self.shared}/libraries"

    @property
    def store(self) -> str:
        return f"{self.state}/store.sqlite"

    @property
    def governor_log(self) -> str:
        return f"{self.state}/governor.log"

    def log(self, job: int) -> str:
        return f"{self.state}/logs/{job}.log"

    def flight(self, job: int) -> str:
        """The folder of a job's flight record."""
        return f"{self.state}/flights/{job}"

    def ticket(self, token: str) -> str:
        return f"{self.state}/tickets/{token}.json"

    def exit_file(self, job: int) -> str:
        return f"{self.state}/exits/{job}.json"

    def create(self) -> None:
        _make_private_folder(os.path.dirname(self.runtime))
        if len(os.fsencode(self.store)) > _MOST_STORE_PATH_BYTES:
            raise UserError(
                f"the state folder's path, of {len(os.fsencode(self.state))} bytes, is too long for SQLite;"
                " set ELBOWROOM_HOME to a shorter one"
            )
        try:
            within = (f"{self.state}/{name}" for name in ("logs", "exits", "tickets"))
            for path in (self.runtime, self.shared, self.state, *within):
                os.makedirs(path, mode=0o700, exist_ok=True)
        except OSError as error:
            raise UserError(
                f"cannot create {error.filename}: {error.strerror}; set ELBOWROOM_HOME to a writable folder"
            ) from None


def find(environ: Mapping[str, str], simulated_gpus: Sequence[int]) -> Places:
    """Return the governor's folders. There is one for each user, home, host, Slurm job and set of GPUs."""
    if home := environ.get("ELBOWROOM_HOME"):
        shared = os.path.realpath(os.path.expanduser(home))
    else:
        from platformdirs import user_state_dir

        shared = os.path.realpath(user_state_dir("elbowroom"))
    names = [os.uname().nodename, f"uid{os.geteuid()}"]
    if allocation := environ.get("SLURM_JOB_ID"):
        names.append(f"slurm{allocation}")
        # A governor sees only the GPUs of the step that started it.
        if gpus := environ.get("SLURM_STEP_GPUS") or environ.get("SLURM_JOB_GPUS"):
            names.append(f"gpus{gpus}" if len(gpus) < 64 else _digest(gpus))
    if simulated_gpus:
        shared += "/simulated"
        names.append(_digest(repr(tuple(simulated_gpus))))
    state = f"{shared}/{re.sub(r'[^A-Za-z0-9.-]', '_', '-'.join(names))}"
    for root in _RUNTIME_ROOTS:
        if _make_private_folder(private := f"{root}/elbowroom-{os.geteuid()}"):
            return Places(shared, state, f"{private}/{_digest(state)}")
    raise UserError(f"cannot have a private folder in any of {', '.join(_RUNTIME_ROOTS)}; make one writable")


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def _make_private_folder(path: str) -> bool:
    """Create the folder, and return whether it is ours alone. It must be: jobs load libraries from it."""
    try:
        if not os.path.lexists(path):
            os.makedirs(path, mode=0o700, exist_ok=True)
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077
