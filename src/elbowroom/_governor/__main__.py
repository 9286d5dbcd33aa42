"""The governor's process. `autostart` reads its stdout until that closes; any text there is an error."""

from __future__ import annotations

import fcntl
import gc
import logging
import os
import resource
import signal
import sys
import time

from elbowroom._base.errors import UserError
from elbowroom._governor.server import Server
from elbowroom._platform import systemd
from elbowroom._platform.paths import Places
from elbowroom._protocol import governor_config

_PREDECESSOR_SECONDS = 10.0


def _lock_runtime_folder(places: Places) -> None:
    # The lock is on the folder itself, which also keeps systemd-tmpfiles from ageing it away.
    folder = os.open(places.runtime, os.O_RDONLY)
    deadline = time.monotonic() + _PREDECESSOR_SECONDS
    while True:
        try:
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise UserError(
                    f"an earlier governor holds {places.runtime} and does not answer; kill it"
                ) from None
            time.sleep(0.02)


def main() -> None:
    if os.fork():
        os._exit(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    os.umask(0o077)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    gc.set_threshold(50_000)  # or each long reply would set off a pass over the whole queue
    logging.basicConfig(format="%(asctime)s %(message)s")
    # The processes that we start inherit stdout. With the pipe, they would keep `autostart` reading.
    to_starter = os.dup(1)
    os.dup2(2, 1)
    if systemd.should_leave_unit(os.environ) and (failure := systemd.leave_unit(os.environ)):
        logging.warning("this governor will end with the unit that has started it: %s", failure)
    given = governor_config.decode(sys.argv[1])
    try:
        _lock_runtime_folder(given.places)
        server = Server(given)
    except UserError as refusal:
        os.write(to_starter, os.fsencode(str(refusal)))
        return
    os.close(to_starter)
    server.serve()
    os._exit(0)  # `shutdown` waits for its socket to close, so that must not happen before we have exited


if __name__ == "__main__":
    main()
