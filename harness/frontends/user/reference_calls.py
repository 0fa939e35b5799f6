"""What happens around each call of a user's reference.

An exception from a reference means that it refuses the input. An exit, a hang or a lack of memory
is no refusal: it would hide the very cases in which the implementation may be wrong.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType

import torch

from ...model.errors import BrokenReferenceError
from ...model.faults import NO_ROOM, Obstacle, not_checked
from ...model.foreign_messages import is_out_of_host_memory

# A reference may rightly be slow on a larger input, or need memory for the square of its size.
_QUICK_ELEMENTS, _LIGHT_ELEMENTS = 2**12, 2**16


@dataclass
class Observer:
    # A worker sets this, to tell the harness whose code it runs. Its argument is true for a call
    # that should be quick.
    watching: Callable[[bool], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


OBSERVER = Observer()


@contextlib.contextmanager
def calling_reference(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Watch a call of the reference on these tensors, and tell its bugs from its refusals."""
    elements = max((tensor.numel() for tensor in tensors), default=0)
    try:
        with OBSERVER.watching(elements <= _QUICK_ELEMENTS):
            yield
    except SystemExit as error:
        raise BrokenReferenceError(f"the reference exits, with status {error.code}") from None
    except Exception as error:
        if _is_a_bug(error):
            message = f"the reference has a bug: {type(error).__name__}: {error}"
            raise BrokenReferenceError(message) from None
        if not is_out_of_host_memory(error):
            raise
        if elements > _LIGHT_ELEMENTS:
            raise not_checked(f"{NO_ROOM}: the reference runs out", Obstacle.MEMORY) from None
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise BrokenReferenceError(f"the reference runs out of memory on {shapes}") from None


def _is_a_bug(error: Exception) -> bool:
    """Return whether a name is missing, other than a variable that an empty loop left unset."""
    if isinstance(error, AttributeError):
        return type(error.obj) in (ModuleType, torch.Tensor)
    return isinstance(error, NameError | ImportError) and not isinstance(error, UnboundLocalError)
