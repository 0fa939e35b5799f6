"""Asking aten on the CPU whether it takes a case, while the catalogue is built."""

import signal
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...model.case import FLOATS, INTEGERS, Case
from ...model.foreign_messages import is_out_of_host_memory
from . import arguments, schemas
from .operands import operands

_CPU = torch.device("cpu")
_MAX_ELEMENTS = 2**22
_MAX_CALL_S = 4


class HarnessBugError(Exception):
    """The harness's own code has failed, which must not be taken for a refusal by aten."""


class Reference:
    """aten on the CPU.

    Parameters:
        guard: Calls a function. It raises RuntimeError instead if that call crashed or hung in an
            earlier attempt.
    """

    def __init__(self, guard: Callable[[Callable[[], Any]], Any]) -> None:
        self._guard = guard

    def results(self, case: Case, device: torch.device = _CPU) -> list[torch.Tensor] | None:
        """Return the tensors that aten gives for the case.

        Return None if it refuses the call or crashes, or if a result cannot be judged, as a sparse
        or a complex tensor cannot.
        """
        try:
            returned = self._guard(lambda: _call(case, device))
        except RuntimeError:
            return None
        results = [result for result in tree_leaves(returned) if result is not None]
        if not results or not all(isinstance(x, torch.Tensor | int | float) for x in results):
            return None
        tensors = list(filter(torch.is_tensor, results))
        return tensors if all(map(_can_be_judged, tensors)) else None

    def works(self, case: Case) -> bool:
        """Return whether the case is small enough to try, and aten gives a usable result."""
        sizes = [case.numel, *(operand.numel for operand in operands(case).values())]
        return max(sizes) <= _MAX_ELEMENTS and self.results(case) is not None

    def gives_numbers(self, case: Case) -> bool:
        """Return whether aten takes the case, and at most a fifth of each result is NaN."""
        results = self.results(case)
        if results is None:
            return False
        return all(x.isnan().double().mean() <= 0.2 for x in results if x.numel())


def _can_be_judged(tensor: torch.Tensor) -> bool:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return tensor.layout == torch.strided and dtype in FLOATS + INTEGERS


def _call(case: Case, device: torch.device) -> Any:
    """Return aten's result, or None if it refuses the call or resizes one of its arguments."""
    signal.alarm(_MAX_CALL_S)
    try:
        op, named_args = schemas.overload(case.op), arguments.make_arguments(case, device)
        tensors = arguments.tensors_in(op, named_args)
        before = [(x.shape, x.untyped_storage().nbytes()) for x in tensors]
        result = arguments.call(op, named_args, device)
        # A check puts each tensor between memory guards, where it could not grow.
        return (
            result if before == [(x.shape, x.untyped_storage().nbytes()) for x in tensors] else None
        )
    except arguments.RefusedError:
        return None
    except Exception as error:
        if is_out_of_host_memory(error):
            return None
        raise HarnessBugError(f"{case.id}: {type(error).__name__}: {error}") from error
    finally:
        signal.alarm(0)
