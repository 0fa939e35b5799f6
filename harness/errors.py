"""The one exception that reaches users."""


class HarnessError(Exception):
    """The command cannot do its job. The message names the cause; the exit status is 2."""


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)
