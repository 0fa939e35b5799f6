"""The contract of a call, as the reference shows it: its results and effects, or an exception.

A result is known by its path in what the call returns, such as `result` or `result[1]`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..inputs.bits import same_bits
from ..model.faults import CaseEndedError
from ..model.foreign_messages import lacks_kernel
from .oracles.bound import flatten
from .oracles.trace import QuietMode, written_arguments

# An implementation must raise the same one of these as the reference, but not the same subclass.
_EXCEPTION_CLASSES = (IndexError, TypeError, ValueError, RuntimeError)
_MAX_COMPARED_ELEMENTS = 2**22  # in an input on the CPU that is copied, to see whether it changes


@dataclass(frozen=True)
class ResultType:
    """The shape and the dtype of one result. The dtype is None for a Python number."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None


@dataclass(frozen=True)
class Effects:
    """What a call does to its arguments, each of which is known by its index among the tensors.

    Attributes:
        changes: The arguments that it changes in place.
        returns: For each result that is itself a changed argument, that argument.
        aliases: For each result that may share an argument's memory, that argument.
        views: Those of `aliases` that must share it.
    """

    changes: tuple[int, ...] = ()
    returns: Mapping[str, int] = field(default_factory=dict)
    aliases: Mapping[str, int] = field(default_factory=dict)
    views: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Contract:
    """What an implementation must do on one call, apart from the values that it gives.

    For example, `x.add_(1)` gives one result of the type of `x`, changes tensor 0 and returns it.

    Attributes:
        result_types: The shape and dtype of each result that is a tensor or a number, by its name.
        effects: What the call does to its arguments.
        others: The other results, such as None.
        raises: The class of the exception, if the reference refuses the call.
        message: The first line of that exception.
        no_kernel: Whether the reference refuses only because torch has no kernel for the dtype.
            An implementation may then give a right result.
        may_raise: Whether the reference refuses the inputs' layout but takes contiguous copies. An
            implementation may then either raise or compute the result.
    """

    result_types: Mapping[str, ResultType] = field(default_factory=dict)
    effects: Effects = Effects()
    others: Mapping[str, Any] = field(default_factory=dict)
    raises: type[BaseException] | None = None
    message: str = ""
    no_kernel: bool = False
    may_raise: bool = False


class _Writes(QuietMode):
    """A mode that collects the tensors that ops write."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors += written_arguments(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def watching_changes(tensors: Sequence[torch.Tensor]) -> Iterator[list[int]]:
    """Yield a list that gets, when the block ends, the index of each tensor that it has changed."""
    versions = [tensor._version for tensor in tensors]
    # Not every write moves the version: `p.data.add_()` and batch norm's running statistics do not.
    # So values are compared too. Meta tensors have none, and the ops are watched instead.
    before = [t.detach().clone() if _is_cheap_to_compare(t) else None for t in tensors]
    writes, changed = _Writes(), list[int]()
    with writes if any(t.is_meta for t in tensors) else contextlib.nullcontext():
        yield changed
    changed += (
        index
        for index, (tensor, version, old) in enumerate(zip(tensors, versions, before, strict=True))
        if tensor._version != version
        or not (old is None or same_bits(tensor, old))
        or any(shares_storage(tensor, written) for written in writes.tensors)
    )


def observe(
    run: Callable[[Sequence[torch.Tensor]], Any], tensors: Sequence[Any]
) -> tuple[Any, Any]:
    """Call the reference through `run`, and return its contract and its result.

    If the reference raises, the contract records the exception and the result is None.
    """
    try:
        with watching_changes(tensors) as changes:
            result = run(tensors)
    except (torch.OutOfMemoryError, MemoryError, CaseEndedError):
        raise
    except Exception as error:
        error_class = next((c for c in _EXCEPTION_CLASSES if isinstance(error, c)), Exception)
        first_line = next(iter(str(error).strip().splitlines()), "")
        message = f"{type(error).__name__}: {first_line[:200]}"
        return Contract(raises=error_class, message=message, no_kernel=lacks_kernel(error)), None
    result_types, others, returns, aliases = {}, {}, {}, {}
    for name, leaf in flatten(result).items():
        if isinstance(leaf, torch.Tensor):
            result_types[name] = ResultType(tuple(leaf.shape), leaf.dtype)
            for index, tensor in enumerate(tensors):
                if leaf is tensor and index in changes:
                    returns[name] = index
                elif leaf.numel() and shares_storage(leaf, tensor):
                    aliases[name] = index
        elif isinstance(leaf, int | float):
            result_types[name] = ResultType((), None)
        else:
            others[name] = leaf
    return Contract(result_types, Effects(tuple(changes), returns, aliases), others), result


def _is_cheap_to_compare(tensor: torch.Tensor) -> bool:
    """Return whether to copy an input. On a GPU, only what may be running statistics is copied."""
    if tensor.is_meta or tensor.is_complex() or tensor.layout != torch.strided:
        return False
    if tensor.is_cpu:
        return tensor.dim() == 1 or tensor.numel() <= _MAX_COMPARED_ELEMENTS
    return tensor.dim() == 1 and len(tensor) <= 2**16


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    dense = a.layout == b.layout == torch.strided
    return dense and a.untyped_storage()._cdata == b.untyped_storage()._cdata
