"""Asking the reference about the calls of a signature that is still being refined."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import decomposition_table

from ....inputs.parameters import Domain, TensorParameter
from ....inputs.signature import Signature
from ....inputs.sizes import Sizes
from ....judging.oracles.bound import as_tensor, flatten
from ....judging.oracles.trace import QuietMode
from ....model.case import Case
from ..inputs import Definition, MakerError, UserInputs

# For some tensors by name, a function that changes their plain values.
Changes = Mapping[str, Callable[[torch.Tensor], torch.Tensor]]


class CheckedBackwards(QuietMode):
    """Runs each backward op's decomposition first, which checks sizes that its kernel trusts."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "backward" in func.__name__ and func in decomposition_table:
            decomposition_table[func](*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class Probe:
    """A signature under refinement, and the means to try its calls on the reference.

    Attributes:
        dtype: The dtype in which calls are tried.
        zeroed: The example's integer tensors whose range is not known yet. They may be indices,
            so they are filled with 0 until it is.
    """

    def __init__(self, definition: Definition, signature: Signature) -> None:
        self.definition, self.signature, self.dtype = definition, signature, signature.dtypes[0]
        self.zeroed = {t.name for t in signature.tensors if t.stored_at is not None and t.below}

    @property
    def inputs(self) -> UserInputs:
        return UserInputs(self.definition, [self.signature])

    def case(self, sizes: Sizes | None = None) -> Case:
        return self.signature.case(self.dtype, sizes)

    def results(
        self, sizes: Sizes | None = None, changes: Changes | None = None
    ) -> list[torch.Tensor] | Exception:
        """Return the reference's results, or the exception with which it refuses the call.

        For a reference that only changes its arguments, the results are those arguments.
        """
        inputs, case, changes = self.inputs, self.case(sizes), changes or {}
        if any(min(t.shape(case.sizes), default=0) < 0 for t in self.signature.tensors):
            return ValueError("a size is negative")
        try:
            made = inputs.make_tensors(case, torch.device("cpu"))
        except MakerError as error:
            return error.__cause__ if isinstance(error.__cause__, Exception) else error
        tensors = []
        for tensor, values in zip(self.signature.tensors_of(case), made, strict=True):
            is_zeroed = tensor.name in self.zeroed and tensor.domain != Domain.EXAMPLE
            values = torch.zeros_like(values) if is_zeroed else values.clone()
            tensors.append(changes[tensor.name](values) if tensor.name in changes else values)
        call = inputs.call(case)
        try:
            args, kwargs = call.bind(tensors)  # a user's dataclass may refuse its fields
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)
                returned = self.definition.reference(*args, **kwargs)
        except Exception as error:
            return error
        leaves = flatten(returned).values()
        return [
            as_tensor(x) for x in leaves if isinstance(x, torch.Tensor | int | float)
        ] or tensors

    def works(self, sizes: Sizes | None = None, changes: Changes | None = None) -> bool:
        return isinstance(self.results(sizes, changes), list)

    def gives_numbers(self, changes: Changes | None = None) -> bool:
        """Return whether the reference takes the call, and gives no NaN."""
        results = self.results(None, changes)
        return isinstance(results, list) and not any(x.isnan().any() for x in results)

    def tensor(self, name: str) -> TensorParameter:
        return next(tensor for tensor in self.signature.tensors if tensor.name == name)

    def change_size(self, name: str, **changes: Any) -> None:
        self.signature = self.signature.replace_size(name, **changes)

    def change_tensor(self, name: str, **changes: Any) -> None:
        self.signature = self.signature.replace_tensor(name, **changes)
