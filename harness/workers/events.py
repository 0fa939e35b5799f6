"""The messages that a worker sends to the harness."""

import enum
from pathlib import Path


class Event(enum.Enum):
    """What has happened in a worker. The first five are sent as `(event, payload)`."""

    STARTED = enum.auto()  # with the pid of the process that serves requests
    ANSWERED = enum.auto()  # with the answer
    REFUSED = enum.auto()  # with the message of a HarnessError, which ends the command
    FAILED = enum.auto()  # with the Outcome of any other error, which costs one case
    DIED = enum.auto()  # with the exit status; the supervisor, its parent process, sends this

    # These say whose code runs from now on.
    IMPORTING = enum.auto()
    CALLING = enum.auto()  # the implementation under test is called
    CALLING_SMALL_REFERENCE = enum.auto()  # the reference, on input that should be quick
    CALLING_LARGE_REFERENCE = enum.auto()  # the reference, on input that may be slow
    RETURNED = enum.auto()  # the harness's own code runs again

    # These show that a slow call has not hung.
    PROGRESSED = enum.auto()
    COMPILE_BEGAN = enum.auto()
    COMPILE_ENDED = enum.auto()
    COMPILER_SEEN = enum.auto()  # a compiler that does not announce itself is at work just now

    PAUSED = enum.auto()  # a graded solution has stopped using the GPU, and waits to go on


# The harness must hear of these at once, to measure how long a compile takes.
URGENT = (Event.COMPILE_BEGAN, Event.COMPILE_ENDED, Event.COMPILER_SEEN)


class EventFile:
    """The events that have no payload, as one byte each in a file of the worker's home folder.

    A worker has several events for each call. If they were sent over the connection, each would
    wake the harness, which would then take the worker's CPU core. The harness reads this file a few
    times a second instead.
    """

    def __init__(self, home: str) -> None:
        self._file = Path(home, ".events").open("a+b", buffering=0)  # noqa: SIM115 - see `close`

    def append(self, event: Event) -> None:
        self._file.write(bytes([event.value]))

    def unread(self) -> list[Event]:
        return list(map(Event, self._file.read()))

    def clear(self) -> None:
        self._file.truncate(0)
        self._file.seek(0)

    def close(self) -> None:
        self._file.close()
