"""The process that ends a private MPS daemon once no job uses it, however their supervisors have ended."""

import contextlib
import fcntl
import os
import shutil
import time

from elbowroom._platform import mps

USERS = "users"  # a file in the daemon's folder, on which each supervisor holds a shared lock


def main() -> None:
    folder, daemon = os.environ[mps.PIPE_VARIABLE], mps.Daemon(os.environ)
    with open(f"{folder}/{USERS}") as users:
        if os.fork():  # so that it is no child of a supervisor's
            os._exit(0)
        while True:
            fcntl.flock(users, fcntl.LOCK_EX)
            with contextlib.suppress(TimeoutError):
                if not daemon.clients():  # of a job whose supervisor was killed, or that it left running
                    daemon.quit()
                    shutil.rmtree(folder, ignore_errors=True)
                    return
            fcntl.flock(users, fcntl.LOCK_UN)
            time.sleep(1)


if __name__ == "__main__":
    main()
