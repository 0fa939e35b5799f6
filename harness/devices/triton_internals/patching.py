"""Replacing a part of Triton, after checking that it is the part that the harness knows."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import triton

from ...model.errors import HarnessError

SUPPORTED = ((3, 4), (3, 9))  # the oldest and the newest Triton whose interpreter is known
VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])


class UnknownTritonError(HarnessError):
    """The installed Triton differs from those whose interpreter the harness can patch."""

    def __init__(self, difference: str) -> None:
        oldest, newest = (".".join(map(str, version)) for version in SUPPORTED)
        super().__init__(
            f"Triton {triton.__version__} cannot be checked with no GPU: {difference}. "
            f"Install one from {oldest} to {newest}, in a venv of its own if this is your vendor's"
        )


def patch(owner: Any, name: str, replacement: Any, *parameters: str) -> Callable[..., Any]:
    """Set `owner.<name>` to `replacement`, and return the original.

    Raise UnknownTritonError if there is no original, or if its parameters, after any `self`, do not
    start with `parameters`.
    """
    where = f"{getattr(owner, '__name__', owner)}.{name}"
    if (original := getattr(owner, name, None)) is None:
        raise UnknownTritonError(f"it has no {where}")
    if parameters:
        actual = tuple(
            parameter for parameter in inspect.signature(original).parameters if parameter != "self"
        )
        if actual[: len(parameters)] != parameters:
            raise UnknownTritonError(f"{where} takes {', '.join(actual)}")
    if inspect.isfunction(replacement):
        replacement.__wrapped__ = original  # type: ignore[attr-defined]  # for a second patch
    setattr(owner, name, replacement)
    return original


def _calling(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """Return `wrapper` with `original` as its first argument.

    Unlike a `functools.partial`, the result becomes a method if it is put on a class.
    """
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


@contextlib.contextmanager
def wrapped(owner: Any, wrappers: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Inside the block, turn `owner.<name>(...)` into `wrappers[name](original, ...)`.

    `owner` is a class or an instance. A name that this version of Triton lacks is left out.
    """
    previous = {name: vars(owner).get(name) for name in wrappers if hasattr(owner, name)}
    for name in previous:
        setattr(owner, name, _calling(wrappers[name], getattr(owner, name)))
    try:
        yield
    finally:
        for name, original in previous.items():
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
