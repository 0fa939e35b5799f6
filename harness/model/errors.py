"""The exceptions that every layer shares."""


class HarnessError(Exception):
    """The command cannot do its job. The message names the cause; the exit status is 2."""


class BrokenReferenceError(BaseException):
    """A user's reference exits or runs out of memory, which is an error of its spec.

    It does not derive from `Exception`, since an `Exception` from a reference means that the
    reference refuses the input.
    """


def root_cause(error: BaseException) -> BaseException:
    """Return the exception at the end of the chain of `raise ... from`."""
    return error if error.__cause__ is None else root_cause(error.__cause__)
