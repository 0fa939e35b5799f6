"""The inputs of a user's op that is described by an example or by named sizes.

A signature describes a family of the op's calls, and a case is one of them. A tensor's domain is
the set of values that it may hold. A `Choice` is an argument with several values to try, and a case
holds each as a "label": a version of the value that JSON can store.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...inputs.call import Call
from ...inputs.domains import PLAIN
from ...inputs.op_inputs import OpInputs
from ...inputs.parameters import Choice, Domain, Scalar, TensorParameter, label_of
from ...inputs.request import SEED_STEP
from ...inputs.signature import Signature
from ...judging.cost import count_on_meta
from ...model.case import Case, shares_memory
from . import unused
from .example import Example

_DIM_NAMES = ("dim", "axis")


@dataclass(frozen=True)
class Definition:
    """The parts of a user's op that cannot be sent between processes.

    Each process reads them from the spec's own file.

    Attributes:
        arguments: The `arguments=` of the op.
        defaults: The default values of the reference's parameters.
        makers: The `make=` function of each tensor that has one.
        distributions: The `values=` of the op, if it has any.
        example: Returns the example of a signature by its number. None with named sizes.
        make: The `make=` of the op, if it has one.
        as_example: Flattens what `make` returns into an `Example`.
    """

    name: str
    reference: Callable[..., Any]
    arguments: Mapping[str, Sequence[Any]]
    defaults: Mapping[str, Any]
    makers: Mapping[str, Callable[..., Any]]
    distributions: Sequence[str] | None
    example: Callable[[int], Example] | None
    make: Callable[..., Any] | None = None
    as_example: Callable[[Any], Example] | None = None


class MakerError(Exception):
    """The user's `make=` function has failed. The cause of this exception says how."""


def choices_of(arguments: Mapping[str, Sequence[Any]]) -> list[Choice]:
    """Return a `Choice` for each entry of the op's `arguments=`."""
    return [Choice(name, tuple(map(label_of, values))) for name, values in arguments.items()]


def value_for_label(label: Any, values: Sequence[Any]) -> Any:
    """Return the one of `values` that has this label, or else the label itself."""
    same = (v for v in values if label_of(v) == label and type(label_of(v)) is type(label))
    return next(same, label)


class UserInputs(OpInputs):
    """The inputs of a user's op, given its signatures and the rest of its definition."""

    def __init__(self, definition: Definition, signatures: Sequence[Signature]) -> None:
        super().__init__(definition.name, signatures)
        self._definition = definition
        self._by_number = {signature.number: signature for signature in signatures}

    def signature(self, case: Case) -> Signature:
        # `case.example` is the number of the case's signature, of which each example has one.
        return self._by_number[case.example]

    def arrange(self, case: Case, leaves: list[Any]) -> Call:
        """Build the call from its flat arguments, nested as in the example if there is one."""
        if self._definition.example:
            example = self._definition.example(case.example)
            return Call(
                leaves[: len(example.leaves)], example.structure, self.changed_defaults(case)
            )
        signature = self.signature(case)
        count, names = len(signature.tensors), (choice.name for choice in signature.choices)
        return Call.of(leaves[:count], dict(zip(names, leaves[count:], strict=True)))

    def argument(self, case: Case, choice: Choice) -> Any:
        # If the harness, and not the user, chose to vary an argument, `usual` is its value in the
        # cases that leave it alone.
        if choice.name not in self._definition.arguments:
            return case.arg(choice.name, choice.usual)
        return value_for_label(case.arg(choice.name), self._definition.arguments[choice.name])

    def changed_defaults(self, case: Case) -> dict[str, Any]:
        names = {choice.name for choice in self.signature(case).choices if choice.is_default}
        return {name: value for name, value in case.args if name in names}

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        """Return the case's tensors.

        With one of `unused.DISTRIBUTIONS`, elements that the reference ignores are set to NaN or to
        huge values, so that a kernel which uses them gives a wrong result.
        """
        tensors = super().make_tensors(case, device)
        if case.values not in unused.DISTRIBUTIONS:
            return tensors
        call = self.call(case)

        def run(given: Sequence[torch.Tensor]) -> Any:
            args, kwargs = call.bind(given)
            return self._definition.reference(*args, **kwargs)

        # A bad index would end the process on a GPU.
        poisoned = unused.poisoned(run, [tensor.cpu() for tensor in tensors], case.values)
        return [tensor.to(device) for tensor in poisoned]

    def is_valid(self, case: Case) -> bool:
        if case.values in unused.DISTRIBUTIONS and any(map(shares_memory, case.layouts)):
            return False  # an unused element may be a used one too
        return super().is_valid(case) and not self._masks_across_rows(case)

    def _masks_across_rows(self, case: Case) -> bool:
        """Return whether -inf masks part of the last dim, while the op works along another.

        The op would then see rows that are all -inf, for which a reference's NaN is an accident.
        """
        # These are the dim arguments that the harness varies. A case holds None for the usual dim.
        moved = (
            c for c in self.signature(case).choices if c.name in _DIM_NAMES and c.usual is not None
        )
        is_masked = case.values.rpartition(":")[2].startswith("masked")
        return is_masked and any(case.arg(choice.name) is not None for choice in moved)

    def stored_leaves(self, case: Case) -> Sequence[Any]:
        return self._definition.example(case.example).leaves if self._definition.example else ()

    def selected_dims(self, case: Case) -> Any:
        return case.arg("dim")

    def scalars(self, case: Case) -> dict[str, Any]:
        """Return the value of each argument that is not a tensor, the reference's defaults too."""
        given = {
            parameter.name: self.scalar(case, parameter)
            for parameter in self.signature(case).parameters
            if isinstance(parameter, Choice | Scalar)
        }
        return {**self._definition.defaults, **given}

    def ignored_indices(self, case: Case, tensor: TensorParameter) -> Sequence[int]:
        """Return the out-of-range indices that the op skips, such as its `ignore_index`."""
        scalars = self.scalars(case) if tensor.ignored else {}
        indices = (scalars.get(each) if isinstance(each, str) else each for each in tensor.ignored)
        return [index for index in indices if type(index) is int]

    def distributions_for(self, case: Case, tensor: TensorParameter) -> Sequence[str]:
        # The user's `values=` applies only to tensors that may hold any values.
        if self._definition.distributions and tensor.domain == Domain.ANY:
            return self._definition.distributions
        return super().distributions_for(case, tensor)

    def distribution_of(self, case: Case, tensor: TensorParameter) -> str:
        """Return the tensor's distribution. The first of the user's `values=` is the default."""
        distribution, listed = super().distribution_of(case, tensor), self._definition.distributions
        if distribution == PLAIN and listed and tensor.domain == Domain.ANY:
            is_asked_for = PLAIN in listed and case.values.endswith(PLAIN)
            return PLAIN if is_asked_for else listed[0]
        return distribution

    def make_tensor(
        self, case: Case, tensor: TensorParameter, index: int, device: torch.device
    ) -> torch.Tensor:
        """Return one tensor's values, from the user's seeded `make=` function if it has one."""
        if tensor.domain != Domain.MADE:
            return super().make_tensor(case, tensor, index, device)
        shape, dtype = tensor.shape(case.sizes), getattr(torch, tensor.dtype or case.dtype)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(case.seed + SEED_STEP * index)
            try:
                values = self._call_maker(
                    tensor.name, {"shape": shape, "dtype": dtype, **case.sizes}
                )
            except Exception as error:
                raise MakerError(f"`make=` of {tensor.name} raises {error!r}") from error
        return values.detach().to(device, dtype)

    def _call_maker(self, name: str, offered: Mapping[str, Any]) -> torch.Tensor:
        """Call a tensor's `make=` with the offered arguments that it has parameters for."""
        maker, shape = self._definition.makers[name], offered["shape"]
        try:
            wanted = inspect.signature(maker).parameters
        except ValueError:  # torch's own functions, such as `torch.rand`, have no signature
            values = maker(shape)
        else:
            values = maker(**{key: offered[key] for key in wanted if key in offered})
        if not isinstance(values, torch.Tensor) or values.shape != shape:
            actual = getattr(values, "shape", values)
            raise ValueError(f"`make=` of {name} gives {actual}, not a tensor of {shape}")
        return values

    def reference_cost(self, case: Case) -> tuple[int, int]:
        """Return the element count of the reference's largest tensor, and its flops if known."""
        call = self.call(case)
        tensors = [
            torch.empty(tensor.shape, dtype=getattr(torch, tensor.dtype), device="meta")
            for tensor in call.tensors
        ]

        def run() -> None:
            args, kwargs = call.bind(tensors)
            self._definition.reference(*args, **kwargs)

        count = count_on_meta(run)
        return (count.peak, count.flops) if count else super().reference_cost(case)
