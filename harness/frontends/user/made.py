"""The inputs of an op whose arguments are all built together by its `make=` function.

A case describes one call, and its signature lists the call's parameters and named sizes. "Leaves"
are the flattened arguments. A tensor's domain is `ANY` if `make=` gave it normal values, and only
then may the harness give it another input distribution than `PLAIN`, the default.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch

from ...inputs import structures
from ...inputs.call import Call, TensorArg
from ...inputs.domains import PLAIN
from ...inputs.hollow import HollowTensors
from ...inputs.op_inputs import OpInputs
from ...inputs.parameters import Choice, Domain, Scalar, TensorParameter
from ...inputs.signature import Signature
from ...inputs.sizes import Dim, Sizes
from ...model.case import Case
from .example import Example
from .inputs import Definition, MakerError, UserInputs
from .reproducible import reproducibly

_MAX_CPU_ELEMENTS = 2**22  # the shapes of a larger case are taken from meta tensors


def size_parameters(make: Any) -> dict[str, int | None]:
    """Return the sizes that a `make=` function takes, each with its default if it has one."""
    parameters = inspect.signature(make).parameters.values()
    return {
        p.name: p.default if type(p.default) is int else None
        for p in parameters
        if p.name != "dtype"
    }


def build(
    definition: Definition,
    sizes: Sizes,
    dtype: str,
    values: str = PLAIN,
    seed: int = 0,
    mode: contextlib.AbstractContextManager[Any] | None = None,
) -> tuple[Example, list[structures.StructureCall]]:
    """Call `make=`, and return the arguments that it built and its calls of `harness.inputs`.

    `values` may ask one of those calls for an edge case, as "offsets:empty" does. `make=` runs
    inside `mode`, such as the meta device. Raises MakerError if it fails.
    """
    assert definition.make and definition.as_example
    takes_dtype = "dtype" in inspect.signature(definition.make).parameters
    keywords = {**sizes, "dtype": getattr(torch, dtype)} if takes_dtype else dict(sizes)
    with (
        reproducibly(),
        structures.building(values) as structure_calls,
        mode or contextlib.nullcontext(),
    ):
        torch.default_generator.manual_seed(seed)
        try:
            given = definition.make(**keywords)
        except Exception as error:
            raise MakerError(f"`make=` raises {error!r}") from error
    return definition.as_example(given), structure_calls


def _for_make(case: Case) -> Case:
    """Return the case with only those fields that `make=` depends on."""
    return case.replace(layouts=(), scenario="", args={}, config=0)


class MadeInputs(UserInputs):
    """The inputs of an op with `make=`. Sizes for which that function raises are not valid.

    The dims in the signature only guide the generator. Each call has the shapes and the numbers
    that `make=` really returned, which may depend on its random values.
    """

    can_be_huge = False  # `make=` runs on the CPU, where that takes minutes

    def __init__(self, definition: Definition, signatures: Sequence[Signature]) -> None:
        super().__init__(definition, signatures)
        self._cached_build = functools.lru_cache(maxsize=4)(self._build)
        self._cached_call = functools.lru_cache(maxsize=4096)(self._call_for)

    def _build(self, case: Case, mode: Any = None) -> Example:
        """Return what `make=` builds for the case. Raise MakerError if its arguments differ."""
        example, _ = build(self._definition, case.sizes, case.dtype, case.values, case.seed, mode)
        names = [parameter.name for parameter in self.signature(case).parameters]
        if example.names != names[: len(example.names)]:
            raise MakerError("`make=` returns other arguments for these sizes")
        return example

    def stored_leaves(self, case: Case) -> Sequence[Any]:
        """Return the flattened arguments that `make=` builds for the case."""
        return self._cached_build(_for_make(case)).leaves

    def is_valid(self, case: Case) -> bool:
        if not super().is_valid(case):
            return False
        try:
            self.call(case)
        except MakerError:
            return False
        return True

    def call(self, case: Case) -> Call:
        return self._cached_call(case)

    def _call_for(self, case: Case) -> Call:
        """Return the case's call, with the shapes and scalars that `make=` gives for it."""
        signature = self.signature(case)
        elements = max(math.prod(tensor.shape(case.sizes)) for tensor in signature.tensors)
        example, case_for_make = None, _for_make(case)
        # A test of overflow has offsets past 2^31, so its tensors are too large for real memory.
        if case.tests_overflow:
            example = self._build(case_for_make, HollowTensors())
        elif elements > _MAX_CPU_ELEMENTS:
            try:
                example = self._build(case_for_make, torch.device("meta"))
            except MakerError:  # it may need real values
                if elements > 64 * _MAX_CPU_ELEMENTS:
                    raise
        example = example or self._cached_build(case_for_make)
        leaves, indices = [], iter(range(len(signature.tensors)))
        for parameter, leaf in zip(signature.parameters, example.leaves, strict=False):
            if isinstance(parameter, TensorParameter):
                dtype = parameter.dtype or case.dtype
                layout_and_values = (
                    case.layout(next(indices)),
                    self.describe_values(case, parameter),
                )
                leaf = TensorArg(
                    parameter.name,
                    tuple(leaf.shape),
                    dtype,
                    *layout_and_values,
                    parameter.is_differentiable,
                )
            elif isinstance(parameter, Choice):
                leaf = self.argument(case, parameter)
            leaves.append(leaf)
        return Call(leaves, example.structure, self.changed_defaults(case))

    def call_on_a_part(self, whole: Case, part: Case) -> Call:
        """Return the call to make on a slice of the tensors of `whole`, whose sizes `part` has.

        An argument that repeats a size follows `part`. Any other, such as the longest sequence's
        length, keeps the value that it has in `whole`.
        """
        call = self.call(whole)
        leaves = [
            p.value.evaluate(part.sizes)
            if isinstance(p, Scalar) and isinstance(p.value, Dim)
            else x
            for p, x in zip(self.signature(whole).parameters, call.leaves, strict=False)
        ]
        return dataclasses.replace(call, leaves=leaves)

    def make_tensor(
        self, case: Case, tensor: TensorParameter, index: int, device: torch.device
    ) -> torch.Tensor:
        """Return the tensor that `make=` built, or one of its shape from another distribution.

        A module's parameter or buffer (`Domain.STATE`) is always generated anew.
        """
        assert tensor.stored_at is not None
        made = self.stored_leaves(case)[tensor.stored_at]
        if tensor.domain != Domain.STATE and self.distribution_of(case, tensor) == PLAIN:
            return made.detach().to(device, getattr(torch, tensor.dtype or case.dtype))
        with_made_shape = dataclasses.replace(
            tensor, dims=tuple(Dim((), size) for size in made.shape)
        )
        return OpInputs.make_tensor(self, case, with_made_shape, index, device)

    def distributions_for(self, case: Case, tensor: TensorParameter) -> Sequence[str]:
        return super().distributions_for(case, tensor) if tensor.domain == Domain.ANY else ()

    def distribution_of(self, case: Case, tensor: TensorParameter) -> str:
        return super().distribution_of(case, tensor) if tensor.domain == Domain.ANY else PLAIN
