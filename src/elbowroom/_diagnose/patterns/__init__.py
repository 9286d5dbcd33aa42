"""The messages that `explain` knows. To add one, add a pattern to the table for its subject."""

from elbowroom._diagnose.patterns import (
    applications,
    cuda,
    endings,
    extensions,
    installation,
    library_statuses,
    memory,
    notices,
    program,
    xid,
)

# A pattern that narrows a phrase's meaning has to come before the table that has the phrase in general.
_NARROW = (notices, applications, extensions)
_GENERAL = (memory, program, installation, endings, xid, library_statuses, cuda)
PATTERNS = [pattern for table in (*_NARROW, *_GENERAL) for pattern in table.PATTERNS]

# In the middle of a large log, short phrases are not looked for. These longer ones, which are printed near
# them (digits are ignored), and a few telling short ones stand in for them.
EXTRA_PHRASES = (
    "Traceback (most recent call last)",
    "block: [0,0,0], thread: [0,0,0] Assertion",
    "Assertion `queue->d",
    "Aborted (core dumped)",
    "Bus error (core dumped)",
    "API mismatch: the client has",
    "is in your library path",
    "symbol lookup error",
    "slurmstepd: error: *** JOB",
    "ran out of GPU memory asking",
)
SHORT_PHRASES = ("cuda error", "out of memory", "killed", "NVRM: Xid", "NCCL WARN", "bad_alloc")
