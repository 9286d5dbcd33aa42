"""What programs print, as data. To teach `explain` a message, add a sign to the table for its subject."""

from elbowroom._diagnose.patterns import cuda, endings, installation, libraries, memory, notices, program, xid

# A sign that narrows a phrase's meaning has to come before the table that has the phrase in general.
SIGNS = [
    sign
    for table in (notices, memory, program, installation, endings, xid, libraries, cuda)
    for sign in table.SIGNS
]

# What the sieve looks for in the middle of a large log. It cannot index a short phrase, so these stand in:
# longer ones that come with them (numbers do not count), and a few stems, each of which costs a whole search.
LANDMARKS = (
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
STEMS = ("cuda error", "out of memory", "killed", "NVRM: Xid", "NCCL WARN", "bad_alloc")
