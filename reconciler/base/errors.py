"""The few errors that cross module boundaries."""

import errno


class ReconcilerError(Exception):
    """Something an operator can fix. The hint says how."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint


class UnreadableError(ReconcilerError):
    """A file, program or peer could not be read or understood."""


class GoneError(Exception):
    """The cgroup or process went away while we worked on it. This is normal, and is not reported."""


def is_exhaustion(error: OSError) -> bool:
    """Whether we ran out of descriptors or memory, which says nothing about the file being read."""
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def reason(error: BaseException) -> str:
    """The cause in a few words, for the end of a message."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return str(error) or type(error).__name__
