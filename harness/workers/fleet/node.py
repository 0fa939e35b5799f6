"""Inside a Ray actor, once the shipped harness is on its path."""

from pathlib import Path
from typing import Any

from ...model.errors import HarnessError
from ...model.faults import Kind, Outcome
from ..setup import Setup
from ..watch import WorkerLostError
from ..worker import Worker
from .shipping import unpacked

_NOT_THERE = ("FileNotFoundError", "ModuleNotFoundError")


def _describe(actor: Any, has_gpu: bool) -> tuple[str, str]:
    from ...devices.vendors import adapters

    vendor = adapters.detect() if has_gpu else "cpu"
    if has_gpu and vendor == "cpu":
        raise HarnessError("a node offers a card to Ray, but its torch cannot use one")
    return vendor, adapters.adapter_for(vendor).describe()["device"]


def _ask(actor: Any, setup: Setup, *asked: Any) -> Any:
    actor.worker = actor.worker or Worker(unpacked(setup, Path(actor.folder.name).resolve()))
    answer = actor.worker.ask(*asked)
    for fault in answer.faults if isinstance(answer, Outcome) else ():
        if fault.kind == Kind.RAISED and fault.actual.startswith(_NOT_THERE):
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


def answer(actor: Any, function: str, args: tuple[Any, ...]) -> tuple[str, Any]:
    try:
        return "result", _FUNCTIONS[function](actor, *args)
    except WorkerLostError as lost:
        return "lost", lost.args
    except HarnessError as error:
        return "refused", str(error)
