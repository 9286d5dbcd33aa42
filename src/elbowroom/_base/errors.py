"""The one way in which Elbowroom turns a request down."""

TIMED_OUT = 124
REFUSED = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127


class UserError(Exception):
    """Its text is one line that names the cause and the fix."""

    def __init__(self, message: str, status: int = REFUSED) -> None:
        super().__init__(message)
        self.status = status


class Unanswered(UserError):
    """No governor replied, so the request may or may not have been carried out."""
