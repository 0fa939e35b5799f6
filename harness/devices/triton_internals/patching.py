"""Replacing a part of Triton, once it is seen to be the part that we know."""

import inspect
from collections.abc import Callable
from typing import Any

import triton

from ...model.errors import HarnessError

SUPPORTED = ((3, 4), (3, 9))  # in the interpreter
VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])


class UnknownTritonError(HarnessError):
    def __init__(self, difference: str) -> None:
        oldest, newest = (".".join(map(str, version)) for version in SUPPORTED)
        super().__init__(
            f"Triton {triton.__version__} cannot be checked with no card: {difference}. "
            f"Install one from {oldest} to {newest}, in a venv of its own if this is your vendor's"
        )


def patch(owner: Any, name: str, replacement: Any, *parameters: str) -> Callable[..., Any]:
    """Gives what it replaces, whose parameters after any `self` must start with these."""
    where = f"{getattr(owner, '__name__', owner)}.{name}"
    if (original := getattr(owner, name, None)) is None:
        raise UnknownTritonError(f"it has no {where}")
    if parameters:
        found = tuple(each for each in inspect.signature(original).parameters if each != "self")
        if found[: len(parameters)] != parameters:
            raise UnknownTritonError(f"{where} takes {', '.join(found)}")
    if inspect.isfunction(replacement):
        replacement.__wrapped__ = original  # type: ignore[attr-defined]  # for a second patch
    setattr(owner, name, replacement)
    return original
