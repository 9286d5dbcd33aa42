"""actor.py as a client of mps_control.py, with three more steps.

fault                        a fatal fault, which reaches every client
assert                       a device-side assert, which stays in this one
survive:FILE                 works until that is there, and exits with 0 at the first error
"""

import os
import sys
from pathlib import Path

import actor

pipes = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/nonexistent"))
own = pipes / f"client.{os.getpid()}"
plain_act = actor.act


def fail_with(code):
    actor.cuda.simulator_fail_calls(f"cuCtxSynchronize:1+:{code}".encode())


def act(step):
    verb, _, value = step.partition(":")
    if own.exists() and (code := own.read_text()):
        fail_with(code)
    if verb in ("fault", "assert"):
        if verb == "fault" and own.exists():
            with (pipes / "server.log").open("a") as log:
                log.write("Server is handling a fatal GPU error.\n")
            for client in pipes.glob("client.*"):
                client.write_text("700")
        elif own.exists():
            own.write_text("710")
        fail_with(700 if verb == "fault" else 710)
        act("work:1")
    elif verb == "survive":
        try:
            act(f"work-until:{value}")
        except SystemExit:
            sys.exit(0)
    else:
        plain_act(step)


actor.act = act
if (pipes / "nvidia-cuda-mps-control.pid").exists():
    own.touch()
actor.say(f"pid {os.getpid()} {'with' if own.exists() else 'without'} a daemon")
for argument in sys.argv[1:]:
    act(argument)
