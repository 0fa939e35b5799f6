"""The one exception that reaches users."""


class HarnessError(Exception):
    """The command cannot do its job. The message names the cause; the exit status is 2."""
