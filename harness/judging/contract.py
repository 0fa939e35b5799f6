"""What one run of the reference shows: the form of each result and its effects, or an exception."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..inputs.bits import same_bits
from ..model.faults import CaseEndedError
from .oracles.bound import flatten

_KINDS = (IndexError, TypeError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Form:
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for a Python number


@dataclass(frozen=True)
class Effects:
    """Arguments are known by their places among the call's tensors."""

    changes: tuple[int, ...] = ()
    returns: Mapping[str, int] = field(default_factory=dict)  # results that are a changed argument
    aliases: Mapping[str, int] = field(default_factory=dict)  # those that may share its memory
    views: Mapping[str, int] = field(default_factory=dict)  # those that must


@dataclass(frozen=True)
class Contract:
    forms: Mapping[str, Form] = field(default_factory=dict)
    effects: Effects = Effects()
    others: Mapping[str, Any] = field(default_factory=dict)  # results such as None
    raises: type[BaseException] | None = None
    message: str = ""
    may_raise: bool = False  # the reference refuses the layout alone, so refusing is right too

    @property
    def no_kernel(self) -> bool:
        """aten merely lacks this dtype, so a right result is no fault."""
        return "not implemented for" in self.message


def observe(
    run: Callable[[Sequence[torch.Tensor]], Any], tensors: Sequence[Any]
) -> tuple[Any, Any]:
    """The contract, and the result if there is one."""
    versions = [tensor._version for tensor in tensors]
    # Not every write moves the version: batch norm's running statistics do not.
    before = [t.clone() if t.is_cpu and t.dim() == 1 else None for t in tensors]
    try:
        result = run(tensors)
    except (torch.OutOfMemoryError, MemoryError, CaseEndedError):
        raise
    except Exception as error:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), Exception)
        said = str(error).strip().splitlines() or [""]
        return Contract(raises=kind, message=f"{type(error).__name__}: {said[0][:200]}"), None
    changes = tuple(
        place
        for place, (tensor, version, old) in enumerate(zip(tensors, versions, before, strict=True))
        if tensor._version != version or not (old is None or same_bits(tensor, old))
    )
    forms, others, returns, aliases = {}, {}, {}, {}
    for name, leaf in flatten(result).items():
        if isinstance(leaf, torch.Tensor):
            forms[name] = Form(tuple(leaf.shape), leaf.dtype)
            for place, tensor in enumerate(tensors):
                if leaf is tensor and place in changes:
                    returns[name] = place
                elif leaf.numel() and shares_storage(leaf, tensor):
                    aliases[name] = place
        elif isinstance(leaf, int | float):
            forms[name] = Form((), None)
        else:
            others[name] = leaf
    return Contract(forms, Effects(changes, returns, aliases), others), result


def shares_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    dense = a.layout == b.layout == torch.strided
    return dense and a.untyped_storage()._cdata == b.untyped_storage()._cdata
