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

# Element counts of the largest input. Above the first, a correct reference may be slow. Above the
# second, it may run out of memory, since it may need the square of that count.
_MAX_QUICK_ELEMENTS, _MAX_LOW_MEMORY_ELEMENTS = 2**12, 2**16


@dataclass
class Observer:
    """Holds the hook that is entered around each call of a reference."""

    # A worker process sets this, so that a hang is blamed on the reference and not on the kernel.
    # Its argument is true for a call that should be quick.
    watching: Callable[[bool], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


OBSERVER = Observer()


@contextlib.contextmanager
def calling_reference(tensors: list[torch.Tensor]) -> Iterator[None]:
    """Watch a call of the reference on these tensors, and tell its bugs from its refusals."""
    elements = max((tensor.numel() for tensor in tensors), default=0)
    try:
        with OBSERVER.watching(elements <= _MAX_QUICK_ELEMENTS):
            yield
    except SystemExit as error:
        raise BrokenReferenceError(f"the reference exits, with status {error.code}") from None
    except Exception as error:
        if _is_a_bug(error):
            message = f"the reference has a bug: {type(error).__name__}: {error}"
            raise BrokenReferenceError(message) from None
        if not is_out_of_host_memory(error):
            raise
        if elements > _MAX_LOW_MEMORY_ELEMENTS:
            raise not_checked(f"{NO_ROOM}: the reference runs out", Obstacle.MEMORY) from None
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise BrokenReferenceError(f"the reference runs out of memory on {shapes}") from None


def _is_a_bug(error: Exception) -> bool:
    """Return whether the error is a missing name, import or attribute, and so no refusal of input.

    An unbound local does not count, since a loop over an empty input may leave a variable unset.
    """
    if isinstance(error, AttributeError):
        return type(error.obj) in (ModuleType, torch.Tensor)
    return isinstance(error, NameError | ImportError) and not isinstance(error, UnboundLocalError)
