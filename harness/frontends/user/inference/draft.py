"""Asking the reference about the calls of a signature that is still being refined.

A signature lists an op's parameters, its named sizes, and each tensor's domain (the values that it
may hold). "Plain" values are those of the default input distribution.
"""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import decomposition_table

from ....inputs.domains import PLAIN
from ....inputs.parameters import Choice, Domain, TensorParameter
from ....inputs.signature import Signature
from ....inputs.sizes import Sizes
from ....judging.contract import watching_changes
from ....judging.oracles.bound import as_tensor, flatten
from ....judging.oracles.trace import QuietMode
from ....model.case import FLOATS, Case
from ..inputs import Definition, MakerError, UserInputs
from ..made import MadeInputs
from .partitions import placeholder
from .uses import Use

# For some tensors by name, a function that changes their plain values.
ValueChanges = Mapping[str, Callable[[torch.Tensor], torch.Tensor]]
Results = list[torch.Tensor] | Exception

# The reference is not called again at the example's sizes if their product is above this.
_MAX_EXAMPLE_WORK = 2**24


def are_equal(one: Results, other: Results) -> bool:
    """Return whether the reference took both calls, and gave the same results, NaN included."""
    if isinstance(one, Exception) or isinstance(other, Exception) or len(one) != len(other):
        return False
    return all(
        a.shape == b.shape and a.double().allclose(b.double(), 0, 0, equal_nan=True)
        for a, b in zip(one, other, strict=True)
    )


class CheckedBackwards(QuietMode):
    """Runs the decomposition of each of aten's backward ops before the op itself.

    The decomposition raises if the sizes disagree, whereas aten's kernel may not check them.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "backward" in func.__name__ and func in decomposition_table:
            decomposition_table[func](*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class SignatureDraft:
    """A signature under refinement, and the means to try its calls on the reference.

    Attributes:
        dtype: The dtype in which calls are tried.
        uses: What the reference does with each integer tensor of the example, by its name.
        placeholders: The example's integer tensors whose domain is not known yet, each with the
            value that fills it until then.
    """

    def __init__(
        self, definition: Definition, signature: Signature, uses: Mapping[str, Use]
    ) -> None:
        self.definition, self.signature, self.dtype = definition, signature, signature.dtypes[0]
        self.uses = uses
        # `below` is the end of a tensor's range of values, which only integer tensors have.
        self.placeholders = {
            tensor.name: placeholder(stored, uses.get(tensor.name, Use.ARITHMETIC))
            for tensor in signature.tensors
            if tensor.below and (stored := self.stored_values(tensor)) is not None
        }

    @property
    def inputs(self) -> UserInputs:
        """Return the object that makes calls and tensors from the signature as it now stands."""
        inputs_class = MadeInputs if self.definition.make else UserInputs
        return inputs_class(self.definition, [self.signature])

    @property
    def example_sizes(self) -> dict[str, int]:
        return {size.name: size.example for size in self.signature.sizes}

    @property
    def is_example_small(self) -> bool:
        return math.prod(self.example_sizes.values()) <= _MAX_EXAMPLE_WORK

    @property
    def argument_names(self) -> list[str]:
        """Return the names of the reference's parameters that the op's calls pass."""
        return [re.split(r"[.\[]", parameter.name)[0] for parameter in self.signature.parameters]

    def stored_values(self, tensor: TensorParameter) -> torch.Tensor | None:
        """Return the values that a tensor has in the user's example, if there is an example."""
        # `stored_at` is the tensor's index among the example's flattened arguments.
        if tensor.stored_at is None or not self.definition.example:
            return None
        return self.definition.example(self.signature.number).leaves[tensor.stored_at].detach()

    def case(self, sizes: Sizes | None = None) -> Case:
        """Return the plainest case at these sizes. Sizes that are not given are small."""
        return self.signature.case(self.dtype, sizes)

    def run_reference(
        self,
        sizes: Sizes | None = None,
        changes: ValueChanges | None = None,
        arguments: Mapping[str, Any] | None = None,
        values: str = PLAIN,
        mode: Any = contextlib.nullcontext(),  # noqa: B008 - it has no state
    ) -> Results:
        """Call the reference. Return its results and changed arguments, or its exception.

        Parameters:
            sizes, arguments, values: How the case differs from the plainest one.
            changes: What to do to the values of some tensors.
            mode: A context to call the reference in.
        """
        inputs, changes = self.inputs, changes or {}
        case = self.case(sizes).with_args(**arguments or {}).replace(values=values)
        if not self.signature.admits(case):
            return ValueError("the sizes do not fit together")
        try:
            made, call = inputs.make_tensors(case, torch.device("cpu")), inputs.call(case)
        except MakerError as error:
            return error.__cause__ if isinstance(error.__cause__, Exception) else error
        tensors = []
        for tensor, plain in zip(self.signature.tensors_of(case), made, strict=True):
            plain = plain.clone(memory_format=torch.contiguous_format)
            # A tensor with the domain `EXAMPLE` keeps its stored values.
            if tensor.name in self.placeholders and tensor.domain != Domain.EXAMPLE:
                plain.fill_(self.placeholders[tensor.name])
            tensors.append(changes[tensor.name](plain) if tensor.name in changes else plain)
        try:
            args, kwargs = call.bind(tensors)  # a user's dataclass may refuse its fields
            with torch.random.fork_rng(devices=[]), watching_changes(tensors) as changed, mode:
                torch.default_generator.manual_seed(0)
                returned = self.definition.reference(*args, **kwargs)
        except Exception as error:
            return error
        leaves = flatten(returned).values()
        results = [as_tensor(x) for x in leaves if isinstance(x, torch.Tensor | int | float)]
        return [*results, *(tensors[index] for index in changed)]

    def reference_accepts(
        self, sizes: Sizes | None = None, changes: ValueChanges | None = None
    ) -> bool:
        """Return whether the reference takes the call without raising."""
        return isinstance(self.run_reference(sizes, changes), list)

    def gives_no_nan(
        self, changes: ValueChanges | None = None, sizes: Sizes | None = None, values: str = PLAIN
    ) -> bool:
        """Return whether the reference takes the call, and gives no NaN."""
        results = self.run_reference(sizes, changes, values=values)
        return isinstance(results, list) and not any(x.isnan().any() for x in results)

    def last_slice_changes(self, size: str) -> ValueChanges:
        """Return changes that disturb the last slice along one size of each float tensor."""

        def disturbed(dim: int, values: torch.Tensor) -> torch.Tensor:
            values.narrow(dim, values.shape[dim] - 1, 1).mul_(-0.5).add_(0.3)
            return values

        return {
            tensor.name: functools.partial(disturbed, index)
            for tensor in self.signature.tensors
            for index, dim in enumerate(tensor.dims)
            if size in dim.names and (not tensor.dtype or tensor.dtype in FLOATS)
        }

    def add_distributions(self, *values: str) -> None:
        """Add these input distributions to those that the signature's cases will try."""
        extra_values = (*self.signature.extra_values, *values)
        self.signature = dataclasses.replace(self.signature, extra_values=extra_values)

    def set_choice(self, choice: Choice) -> None:
        """Add an argument with several values to the signature, replacing any of that name."""
        self.signature = self.signature.with_parameter(choice)

    def tensor(self, name: str) -> TensorParameter:
        return next(tensor for tensor in self.signature.tensors if tensor.name == name)

    def change_size(self, name: str, **changes: Any) -> None:
        self.signature = self.signature.replace_size(name, **changes)

    def change_tensor(self, name: str, **changes: Any) -> None:
        self.signature = self.signature.replace_tensor(name, **changes)
