"""The functions that run inside a Ray actor, once the shipped harness is on its path."""

from pathlib import Path
from typing import Any

from ...model.errors import HarnessError
from ...model.faults import Kind, Outcome
from ..setup import Setup
from ..watch import WorkerLostError
from ..worker import Worker
from .shipping import unpacked

# On a node, these exceptions mean that a file or a module was not sent with the user's code.
_NOT_THERE = ("FileNotFoundError", "ModuleNotFoundError")


def _describe(actor: Any, has_gpu: bool) -> tuple[str, str]:
    """Return the vendor and the model name of this node's device."""
    from ...devices.vendors import adapters

    vendor = adapters.detect() if has_gpu else "cpu"
    if has_gpu and vendor == "cpu":
        raise HarnessError("a node offers a GPU to Ray, but its torch cannot use one")
    return vendor, adapters.adapter_for(vendor).describe()["device"]


def _ask(actor: Any, setup: Setup, *request_and_limits: Any) -> Any:
    """Pass a request and its time limits to the actor's worker, and return the answer.

    The first request starts the worker. Raise HarnessError if the answer shows that the user's code
    failed only because this node lacks a file or a module.
    """
    actor.worker = actor.worker or Worker(unpacked(setup, Path(actor.folder.name).resolve()))
    answer = actor.worker.ask(*request_and_limits)
    for fault in answer.faults if isinstance(answer, Outcome) else ():
        if fault.kind == Kind.RAISED and fault.exception in _NOT_THERE:
            raise HarnessError(
                f"a node lacks what the implementation needs ({fault.actual}). Only the modules "
                "that the code imports and the files that it names in a string are sent"
            )
    return answer


_FUNCTIONS: dict[str, Any] = {
    "describe": _describe,
    "ask": _ask,
    "restart": lambda actor: actor.worker and actor.worker.restart(),
}


def answer(actor: Any, function: str, args: tuple[Any, ...]) -> Any:
    """Call the named function. Return its result, or the exception for the caller to raise."""
    try:
        return _FUNCTIONS[function](actor, *args)
    except WorkerLostError as lost:
        return lost
    except HarnessError as error:
        return HarnessError(str(error))  # a subclass may not survive pickling
