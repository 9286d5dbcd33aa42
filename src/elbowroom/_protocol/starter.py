"""The starter: the process through which a standalone process's shim finds a governor, or starts one.

The shim's side is native/shim/ipc/starter.c. What `enable` has stored runs this module in every later
release, with the path of a shortcut as its argument.
"""

from __future__ import annotations

import contextlib
import glob
import os
import shlex
import sys

from elbowroom._base.errors import UserError
from elbowroom._config import settings
from elbowroom._platform import paths

_MODULE = "elbowroom._protocol.starter"
_PYTHON_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE")


def command() -> str:
    """Return the shell command that runs the starter with this Python, whatever the program's own is.

    It fails only if this installation has gone.
    """
    python = shlex.quote(sys.executable)
    values = {name: value for name in _PYTHON_VARIABLES if (value := os.environ.get(name))}
    if search := values.get("PYTHONPATH"):
        values["PYTHONPATH"] = ":".join(map(os.path.abspath, search.split(":")))
    return "\n".join(
        [
            f"unset LD_PRELOAD PYTHONINSPECT {' '.join(_PYTHON_VARIABLES)}",
            *(f"export {name}={shlex.quote(value)}" for name, value in values.items()),
            # Not in the program's directory, where its files could shadow modules.
            "directory=$PWD; cd /",
            f'{python} -m {_MODULE} "$1" "$directory" || {python} -c "import {_MODULE}"',
        ]
    )


def _leave_shortcut(shortcut: str, places: paths.Places) -> None:
    """Link the shortcut to the socket, and remove those whose runtime folders have gone."""
    private = os.path.dirname(places.runtime)
    if os.path.dirname(shortcut) != private:
        return
    for old in glob.glob(f"{private}/shortcut-*"):
        with contextlib.suppress(OSError):
            if old == shortcut or not os.path.isdir(os.path.dirname(os.readlink(old))):
                os.unlink(old)
    with contextlib.suppress(OSError):
        os.symlink(places.notify_socket, shortcut)


def _main(shortcut: str, directory: str) -> None:
    environ = dict(os.environ)
    if home := environ.get("ELBOWROOM_HOME"):
        environ["ELBOWROOM_HOME"] = os.path.join(directory, os.path.expanduser(home))
    try:
        chosen = settings.for_governor(environ)
    except UserError as error:
        os.write(1, os.fsencode(f"elbowroom: no governor was started for this program: {error}\n"))
        return
    places = paths.find(environ, chosen.simulated_gpus)
    places.create()
    _leave_shortcut(shortcut, places)
    with contextlib.suppress(BrokenPipeError):  # the program has ended, but the next will want a governor
        os.write(1, os.fsencode(f"{places.notify_socket}\n"))

    # Only now, since the program may be waiting for the path.
    from elbowroom._protocol import autostart
    from elbowroom._protocol.client import Client

    autostart.start(places, chosen, environ, Client(chosen, environ, places).connect)


if __name__ == "__main__":
    _main(*sys.argv[1:3])
