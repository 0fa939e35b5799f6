"""The reference, asked about the calls of a signature that is not yet settled."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import decomposition_table

from ...judging.oracles.bound import as_tensor, flatten
from ...judging.oracles.trace import QuietMode
from ...model.case import Case
from . import signature as kinds
from .signature import Signature, Sizes, TensorSpec
from .sized import Definition, SizedCalls

# For some tensors by name, what becomes of their plain values.
Changes = Mapping[str, Callable[[torch.Tensor], torch.Tensor]]


class CheckedBackwards(QuietMode):
    """aten's backward kernels trust their sizes, but their decompositions cannot."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "backward" in func.__name__ and func in decomposition_table:
            decomposition_table[func](*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class Probe:
    def __init__(self, definition: Definition, signature: Signature) -> None:
        self.definition, self.signature, self.dtype = definition, signature, signature.dtypes[0]
        # An example's integers are 0 until their range is known, since they may be indices.
        self.zeroed = {t.name for t in signature.tensors if t.source >= 0 and t.below}

    @property
    def calls(self) -> SizedCalls:
        return SizedCalls(self.definition, [self.signature])

    def case(self, sizes: Sizes | None = None) -> Case:
        return self.calls.case(0, self.dtype, sizes)

    def results(self, sizes: Sizes | None = None, changes: Changes | None = None) -> Any:
        """The results as a list of tensors, or the exception."""
        calls, case = self.calls, self.case(sizes)
        try:
            tensors = []
            for spec, made in zip(
                calls.tensors(case), calls.make_tensors(case, torch.device("cpu")), strict=True
            ):
                unknown = spec.name in self.zeroed and spec.domain != kinds.EXAMPLE
                values = torch.zeros_like(made) if unknown else made.clone()
                tensors.append(
                    changes[spec.name](values)
                    if spec.name in (changes or {}) and changes
                    else values
                )
            args, kwargs = calls.call(case).bind(tensors)
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                found = flatten(self.definition.reference(*args, **kwargs)).values()
        except Exception as error:
            return error
        return [as_tensor(x) for x in found if isinstance(x, torch.Tensor | int | float)] or tensors

    def works(self, sizes: Sizes | None = None, changes: Changes | None = None) -> bool:
        return isinstance(self.results(sizes, changes), list)

    def gives_numbers(self, changes: Changes | None = None) -> bool:
        found = self.results(None, changes)
        return isinstance(found, list) and not any(x.isnan().any() for x in found)

    def tensor(self, name: str) -> TensorSpec:
        return next(tensor for tensor in self.signature.tensors if tensor.name == name)

    def change_size(self, name: str, **changes: Any) -> None:
        self.signature = self.signature.with_size(name, **changes)

    def change_tensor(self, name: str, **changes: Any) -> None:
        self.signature = self.signature.with_tensor(name, **changes)
