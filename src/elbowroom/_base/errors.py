"""The errors that are reported to users, and their exit statuses."""

TIMED_OUT = 124
REFUSED = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class UserError(Exception):
    """An error for the user to fix. Its text is one line that names the cause and the fix.

    `options` has the field names, such as "num_gpus", of the job options that it is about. A command adds
    where those were set, if not by a flag.
    """

    def __init__(self, message: str, status: int = REFUSED, *, options: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.status, self.options = status, options


class Unanswered(UserError):
    """No governor replied, so the request may or may not have been carried out."""
