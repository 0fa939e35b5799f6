"""The inputs of one op: its signatures, and the calls and tensors that its cases stand for.

A `Signature` describes a family of calls: its parameters, its named sizes, and each tensor's domain
(the values that it may hold). A `Case` picks one call: sizes, dtype, layouts, input distribution
and seed. "Plain" means the default choice, such as normal values. The "leaves" of a call are its
arguments, flattened as a pytree. "Stored" values are those of a real call, such as the user's
example. The quick profile is the subset of cases that the shortest check runs.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..model.case import LAYOUTS, STORED, Case, overlaps, strides_in
from ..project.config import one_of
from . import domains, requested
from .call import Call, TensorArg
from .distributions import DISTRIBUTIONS
from .domains import PLAIN
from .integers import HIGHEST_FIRST, lengths_in
from .layouts import place
from .parameters import (
    ABSENT,
    CaseDtype,
    Choice,
    Domain,
    ExampleObject,
    Parameter,
    Scalar,
    TensorParameter,
    label_of,
)
from .request import SEED_STEP, TensorRequest
from .signature import Signature
from .sizes import Dim, Sizes

# The most torch ops that a reference's Python loops may run in an ordinary case. Each is
# replayed many times to derive the error bound, which takes up to a millisecond.
_MAX_LOOP_OPS = 2500


class OpInputs:
    """What the generator, the shrinker and the judge know about the inputs of an op.

    Each way of describing ops (a front end) has a subclass, which passes its signatures and
    implements `arrange`. The other methods work for any signature. A subclass overrides one only
    where its ops have a rule that no signature states, such as tensors that must be built together.

    Attributes:
        signatures: One for each way to call the op, such as each example or each rank.
        gets_many_cases: Whether the generator combines sizes with arguments, dtypes and values.
            That takes about four times as many cases, which is too many for the thousands of
            aten's operators, and needless for an op with hand-picked cases (`listed_cases`).
        is_generated_in_advance: Whether `listed_cases` already holds the generator's fixed cases.
        lists_every_dtype: Whether `listed_cases` has cases in each dtype, so that `--dtype` need
            not convert cases from another dtype.
        lists_combinations: Whether `listed_cases` combines sizes with layouts and arguments.
        takes_several_dims: Whether the dim of `--dim` may be a list.
        may_broadcast: Whether to try tensors that broadcast or have other dtypes.
        can_be_huge: Whether tensors of over 2^31 elements can be made in a few seconds.
        random_share: The fraction of a run's usual number of random cases that this op gets.
    """

    gets_many_cases = True
    is_generated_in_advance = False
    lists_every_dtype = False
    lists_combinations = False
    takes_several_dims = False
    may_broadcast = False
    can_be_huge = True
    random_share = 1.0

    def __init__(self, name: str, signatures: Sequence[Signature]) -> None:
        self.name, self._signatures = name, signatures
        self.dtypes = tuple(dict.fromkeys(d for signature in signatures for d in signature.dtypes))

    # What a front end provides.

    def arrange(self, case: Case, leaves: list[Any]) -> Call:
        """Build a `Call` from `leaves`, which has one value for each parameter of the signature."""
        raise NotImplementedError

    @functools.cached_property
    def signatures(self) -> Sequence[Signature]:
        return self._signatures

    def signature(self, case: Case) -> Signature:
        # `case.example` is the index of the case's signature.
        return self.signatures[case.example]

    def argument(self, case: Case, choice: Choice) -> Any:
        """Return the object that is passed for an argument with a list of values."""
        return case.arg(choice.name)

    def changed_defaults(self, case: Case) -> dict[str, Any]:
        """Return the arguments that a case passes in place of the reference's defaults."""
        return {}

    def stored_leaves(self, case: Case) -> Sequence[Any]:
        """Return the real arguments that the case's signature was made from, if there are any."""
        return ()

    def listed_cases(self) -> Mapping[Case, bool]:
        """Return the op's hand-picked cases, each with whether the quick profile has it."""
        return {}

    def listed_gradient_cases(self) -> Mapping[Case, bool]:
        """Return the same as `listed_cases`, for the cases whose backward pass is judged too."""
        return {}

    def listed_timed_cases(self, seed: int, small: bool) -> Sequence[Case] | None:
        """Return the cases to time, or None to have the generator choose them."""
        return None

    def reference_cost(self, case: Case) -> tuple[int, int]:
        """Return the element count of the reference's largest tensor, and its flops if known."""
        return self.work(case), 0

    # From a case to its call.

    def is_valid(self, case: Case) -> bool:
        """Return whether the case is a call that this op takes, with one right answer."""
        return case.example < len(self.signatures) and self.signature(case).admits(case)

    def call(self, case: Case) -> Call:
        """Return the call that a case stands for. For a gradient case, it is the forward call."""
        signature = self.signature(case)
        sizes = signature.sizes_of(case)
        tensors = {
            tensor.name: TensorArg(
                tensor.name,
                tensor.shape(sizes),
                tensor.dtype or case.dtype,
                case.layout(index),
                self.describe_values(case, tensor),
                tensor.is_differentiable,
            )
            for index, tensor in enumerate(signature.tensors_of(case))
        }

        def leaf_for(parameter: Parameter) -> Any:
            if isinstance(parameter, TensorParameter):
                return tensors.get(parameter.name)
            return self.scalar(case, parameter)

        return self.arrange(case, list(map(leaf_for, signature.parameters)))

    def call_on_a_part(self, whole: Case, part: Case) -> Call:
        """Return the call to make on a slice of the tensors of `whole`, whose sizes `part` has."""
        return self.call(part)

    def scalar(self, case: Case, parameter: Choice | Scalar) -> Any:
        """Return the value that a case gives to a parameter that is not a tensor."""
        if isinstance(parameter, Choice):
            return self.argument(case, parameter)
        value = parameter.value
        # A `Dim` is a formula of the case's sizes. An `ExampleObject` is passed as the example has
        # it, and `stored_at` is its index among the example's leaves.
        if isinstance(value, Dim):
            return value.evaluate(self.signature(case).sizes_of(case))
        if isinstance(value, CaseDtype):
            return getattr(torch, case.dtype)
        if isinstance(value, ExampleObject):
            return self.stored_leaves(case)[value.stored_at]
        return value

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        """Return the values of each tensor of the call, ready to be copied into its layout."""
        tensors = []
        for index, tensor in enumerate(self.signature(case).tensors_of(case)):
            values = self.make_tensor(case, tensor, index, device)
            tensors.append(place(values.shape, case.layout(index)).fitted(values))
        return tensors

    def make_tensor(
        self, case: Case, tensor: TensorParameter, index: int, device: torch.device
    ) -> torch.Tensor:
        """Return the values of the call's tensor at this index, whether stored or generated."""
        signature = self.signature(case)
        tensors = signature.tensors_of(case)
        request = TensorRequest(
            tensor,
            signature.sizes_of(case),
            getattr(torch, tensor.dtype or case.dtype),
            signature.row_dims(case, len(tensor.dims)),
            case.seed + SEED_STEP * index,
            index,
            device,
            earlier_indices=sum(t.domain == Domain.INDICES for t in tensors[:index]),
        )
        if tensor.stored_at is not None and self._uses_stored_values(case, tensor):
            return domains.from_stored(request, self.stored_leaves(case)[tensor.stored_at])
        # `at_least` names another tensor of lengths, below which this one's may not fall.
        for other_index, other in enumerate(tensors):
            if other.name == tensor.at_least:
                shorter = lengths_in(
                    self.make_tensor(case, other, other_index, device), other.domain
                )
                request = dataclasses.replace(request, shortest=shorter.tolist())
        distribution = self.distribution_of(case, tensor)
        return domains.generate(request, distribution, self.ignored_indices(case, tensor))

    def _uses_stored_values(self, case: Case, tensor: TensorParameter) -> bool:
        """Return whether a tensor gets its stored values in this case, and not generated ones.

        Stored indices, offsets, lengths and normalised rows are valid only at the sizes of the
        example, so they are generated anew if a size that they depend on has changed.
        """
        # Only stored values are known to be valid for `EXAMPLE`, and `STATE` is a module's
        # parameter or buffer.
        if tensor.domain in (Domain.EXAMPLE, Domain.STATE):
            return True
        if case.values != STORED:
            return False
        signature, dims = self.signature(case), list[Dim]()
        # Offsets and lengths have a `total`, and indices have `below`, the end of their range.
        if tensor.total:
            dims = [dim for t in signature.tensors if t.total for dim in (*t.dims, t.total)]
        elif tensor.below and tensor.below.names:
            dims = [*tensor.dims, tensor.below]
        elif tensor.domain in (Domain.PROBABILITIES, Domain.UNIT_NORM):
            dims = [*tensor.dims[-1:]]
        sizes = signature.sizes_of(case)
        return all(
            sizes[n] == signature.size_named[n].example for dim in dims for n in dim.depends_on
        )

    def ignored_indices(self, case: Case, tensor: TensorParameter) -> Sequence[int]:
        """Return the indices outside the tensor's range that have a meaning in this case."""
        return ()

    # Input distributions.

    def plain_distributions(self, case: Case) -> Sequence[str]:
        """Return the distributions that a case shrinks to, the plainest first."""
        if case.values.endswith(("dtype_range", "dtype_ends")):  # only their signs may matter
            negative = [x for x in self.special_distributions(case) if x.endswith("all_negative")]
            return (PLAIN, *negative)
        return (PLAIN,)

    def special_distributions(self, case: Case) -> Sequence[str]:
        """Return the other input distributions to try with this case, such as `nan` or `x:nan`."""
        tensors, names = self.signature(case).tensors_of(case), []
        for tensor in tensors:
            for distribution in self.distributions_for(case, tensor):
                if len(tensors) == 1 or distribution in domains.FOR_ALL_TENSORS:
                    names.append(distribution)
                if len(tensors) > 1 and distribution not in domains.ONLY_FOR_ALL_TENSORS:
                    names.append(f"{tensor.name}:{distribution}")
        return list(dict.fromkeys([*names, *self.signature(case).extra_values]))

    def drawn_distributions(self, case: Case) -> Sequence[str]:
        """Return the special distributions that a randomly drawn case may have."""
        return self.special_distributions(case)

    def distributions_for(self, case: Case, tensor: TensorParameter) -> Sequence[str]:
        """Return the special distributions that suit one tensor."""
        floats = (t for t in self.signature(case).tensors if t.domain == Domain.ANY)
        return domains.special_distributions(tensor, is_first=next(floats, None) == tensor)

    def distribution_of(self, case: Case, tensor: TensorParameter) -> str:
        """Return the distribution that a case gives to one tensor.

        `case.values` is either `name:distribution`, for that tensor alone, `one+other:distribution`
        for two, or a distribution for every tensor that it suits.
        """
        target, _, distribution = case.values.rpartition(":")
        if tensor.name in target.split("+"):
            return distribution
        if case.values == HIGHEST_FIRST and tensor.domain == Domain.INDICES:
            return HIGHEST_FIRST
        # These distributions are for ops that return bools, such as `all` or `equal`.
        if distribution in domains.FOR_PREDICATES:
            takes_any_values = tensor.domain in (Domain.ANY, Domain.NUMBERS, Domain.MASK)
            return distribution if takes_any_values and not tensor.is_sorted else PLAIN
        suits_tensor = not target and distribution in self.distributions_for(case, tensor)
        return distribution if suits_tensor else PLAIN

    def describe_values(self, case: Case, tensor: TensorParameter) -> str:
        """Return the word that a finding shows for a tensor's values."""
        if case.values == STORED and tensor.stored_at is not None:
            return STORED
        distribution = self.distribution_of(case, tensor)
        is_plain = distribution == PLAIN and tensor.domain != Domain.ANY
        return tensor.domain.value if is_plain else distribution

    # From a case to others like it.

    def with_dtype(self, case: Case, dtype: str) -> Case:
        return case.replace(dtype=dtype)

    def with_sizes(self, case: Case, sizes: Sizes) -> Case:
        """Return the case with the valid sizes that are nearest to these."""
        return self.with_fitting_strides(self.signature(case).with_sizes(case, sizes))

    def with_short_loops(self, case: Case, max_ops: int = _MAX_LOOP_OPS) -> Case:
        """Return the case, with smaller sizes if Python loops in the reference would take too long.

        The size that adds the most loop steps is cut to just past a lower power of two, as from
        131 to 129 or from 129 to 65. This is repeated until the loops run at most `max_ops` torch
        ops, or as many as in the example.
        """
        signature = self.signature(case)
        limit = max(max_ops, signature.loop_ops({s.name: s.example for s in signature.sizes}))
        while (
            signature.loop_steps and signature.loop_ops(sizes := signature.sizes_of(case)) > limit
        ):
            ops_without = {n: signature.loop_ops({**sizes, n: 1}) for n in signature.looped_names}
            for name in sorted(ops_without, key=lambda name: (ops_without[name], name)):
                past_a_tile = 2 ** (max(sizes[name] - 2, 1).bit_length() - 1) + 1
                smaller = self.with_sizes(case, {name: min(past_a_tile, sizes[name])})
                if signature.loop_ops(signature.sizes_of(smaller)) < signature.loop_ops(sizes):
                    case = smaller
                    break
            else:
                break
        return case

    def with_fitting_strides(self, case: Case) -> Case:
        """Return the case, with "transposed" for any explicit strides that no longer fit."""
        if not any(map(strides_in, case.layouts)):
            return case
        for index, tensor in enumerate(self.call(case.replace(layouts=())).tensors):
            strides = strides_in(case.layout(index))
            if strides and (len(strides) != len(tensor.shape) or overlaps(tensor.shape, strides)):
                case = case.with_layout(index, "transposed")
        return case

    def size_names(self, case: Case) -> list[str]:
        """Return the names of the case's sizes in the order to shrink them: batch sizes first."""
        signature = self.signature(case)
        return sorted(signature.size_named, key=lambda name: not signature.is_batch(name))

    def smaller_sizes(self, case: Case, name: str) -> Sequence[int]:
        """Return the valid values of the size `name` below its current one, in rising order."""
        signature = self.signature(case)
        if name not in signature.size_named:  # shrinking has merged it with another size
            return ()
        return signature.size_named[name].values_below(signature.sizes_of(case)[name])

    def miniature(self, case: Case) -> Case:
        """Return the case with every size made small. A size of 2 or more stays at least 2."""
        signature = self.signature(case)
        sizes = signature.sizes_of(case)
        # A size's `small` is its value while another size is varied, and it is a multiple of
        # `step`.
        small = {s.name: min(sizes[s.name], max(s.small, 2 * s.step)) for s in signature.sizes}
        return self.with_sizes(case, small)

    # Facts about a case.

    def elements(self, case: Case) -> int:
        """Return the element count of the largest input."""
        return max((tensor.numel for tensor in self.call(case).tensors), default=0)

    def span(self, case: Case) -> int:
        """Return the element count of the largest input, or of its storage if that is larger."""
        spans = (place(tensor.shape, tensor.layout).span for tensor in self.call(case).tensors)
        return max([self.elements(case), *spans])

    def work(self, case: Case) -> int:
        """Return a rough upper limit on the number of terms that the reference computes."""
        return max(math.prod(self.signature(case).sizes_of(case).values()), self.elements(case))

    def row_length(self, case: Case) -> int:
        """Return the length of the first tensor's rows, which `max_length` declarations limit."""
        signature = self.signature(case)
        shape = [dim.evaluate(signature.sizes_of(case)) for dim in signature.first_dims]
        return math.prod(shape[dim] for dim in signature.row_dims(case, len(shape)))

    def selected_dims(self, case: Case) -> Any:
        """Return the argument that names the dims which the op works along, or None."""
        choices = self.signature(case).choices
        return next((case.arg(choice.name) for choice in choices if choice.selects_dims), None)

    def call_text(self, case: Case) -> str:
        """Return the call as a bug report prints it, such as `sum(x: float32[4, 33], dim=1)`."""
        arguments = [*map(str, self.call(case).tensors), *(f"{n}={v}" for n, v in case.args)]
        return f"{case.op}({', '.join(arguments)})"

    def describe(self) -> dict[str, Any]:
        """Return what `harness ops` prints about the op."""
        return {
            "signatures": list(map(str, self.signatures)),
            "sizes": [list(map(str, signature.sizes)) for signature in self.signatures],
            "notes": list(
                dict.fromkeys(n for s in self.signatures for n in (*s.notes, *s.caveats))
            ),
        }

    # Cases that the user asks for.

    def case_of_shape(self, shape: Sizes | Sequence[int] | None, dtype: str) -> Case:
        """Return the plainest case with these named sizes, or with this shape of the first tensor.

        Other sizes are those of the example. Raises HarnessError if no signature fits.
        """
        return requested.case_of_shape(self.signatures, shape, dtype)

    def with_keywords(self, case: Case, keywords: Mapping[str, Any]) -> Case:
        """Return the case with the arguments that were passed to `harness.judge`."""
        signature = self.signature(case)
        optional = [tensor.name for tensor in signature.tensors if tensor.is_optional]
        known = [*(choice.name for choice in signature.choices), *optional]
        for name, value in keywords.items():
            one_of(f"keyword for {self.name}", name, known)
            # A keyword that names an optional tensor leaves that tensor out, whatever its value.
            case = case.with_args(**{name: ABSENT if name in optional else label_of(value)})
        return case

    def with_distribution(self, case: Case, distribution: str) -> Case:
        """Return the case with a distribution that the user has named.

        It goes to every tensor that it suits, or else to the first.
        """
        tensors = self.signature(case).tensors_of(case)
        suited = {name for tensor in tensors for name in self.distributions_for(case, tensor)}
        if any(tensor.stored_at is not None for tensor in tensors):
            suited.add(STORED)
        if distribution in (PLAIN, *suited, *self.special_distributions(case)):
            return case.replace(values=distribution)
        one_of("input distribution", distribution, {*DISTRIBUTIONS, *suited})
        return case.replace(values=f"{tensors[0].name}:{distribution}")

    def case_of_row(self, shape: Sizes | Sequence[int], dtype: str, row: Mapping[str, str]) -> Case:
        """Return the case for a row of a cases file. `row` has the text of each column."""
        return self.case_of_shape(shape, dtype)

    def requested_case(self, shape: Any, dtype: str, keywords: Mapping[str, Any]) -> Case:
        """Return the case that `harness.judge` is asked for, or raise HarnessError."""
        keywords = dict(keywords)
        layout = one_of("layout", keywords.pop("layout", "contiguous"), LAYOUTS)
        distribution = keywords.pop("values", None)
        if shape is None:
            names = {name for signature in self.signatures for name in signature.case().names}
            shape = {name: keywords.pop(name) for name in list(keywords) if name in names} or None
        case = self.with_keywords(self.case_of_shape(shape, dtype), keywords)
        if distribution:
            case = self.with_distribution(case, distribution)
        return case.replace(layouts=[layout] * len(self.signature(case).tensors_of(case)))
