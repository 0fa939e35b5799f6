"""The messages that a worker sends to the harness. Each travels as `(event, payload)`."""

import enum


class Event(enum.Enum):
    """What has happened in a worker. Only the first five have a payload."""

    STARTED = enum.auto()  # with the pid of the process that serves requests
    ANSWERED = enum.auto()  # with the answer
    REFUSED = enum.auto()  # with the message of a HarnessError, which ends the command
    FAILED = enum.auto()  # with the Outcome of any other error, which costs one case
    DIED = enum.auto()  # with the exit status; the supervisor sends this one

    # These say whose code runs from now on.
    IMPORTING = enum.auto()
    CALLING = enum.auto()
    CALLING_SMALL_REFERENCE = enum.auto()
    CALLING_LARGE_REFERENCE = enum.auto()
    RETURNED = enum.auto()

    # These show that a slow call has not hung.
    PROGRESSED = enum.auto()
    COMPILE_BEGAN = enum.auto()
    COMPILE_ENDED = enum.auto()
    COMPILER_SEEN = enum.auto()  # a compiler that does not announce itself is at work just now
