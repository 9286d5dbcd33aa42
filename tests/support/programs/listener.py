"""Names each signal that arrives, and survives it. SIGRTMAX, which is delivered after the others, ends it."""

import os
import signal

HEARD = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGWINCH}
HEARD |= {signal.SIGRTMIN, signal.SIGRTMAX}

signal.pthread_sigmask(signal.SIG_BLOCK, HEARD)
print("listening as", os.getpid(), "under", os.getppid(), "now", flush=True)
while (number := signal.sigwait(HEARD)) != signal.SIGRTMAX:
    size = " {}x{}".format(*os.get_terminal_size()) if number == signal.SIGWINCH else ""
    print(f"heard {signal.Signals(number).name}{size}", flush=True)
