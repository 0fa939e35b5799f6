"""The exceptions that every layer shares."""


class HarnessError(Exception):
    """The command cannot do its job. The message names the cause; the exit status is 2."""


class BrokenReferenceError(BaseException):
    """A user's reference exits or runs out of memory, which is an error of its spec.

    It is no `Exception`, since one of those from a reference means that it refuses the input.
    """


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)


def is_out_of_host_memory(error: BaseException) -> bool:
    """torch's allocator for the CPU raises a plain RuntimeError."""
    return isinstance(error, MemoryError) or "can't allocate memory" in str(error)
