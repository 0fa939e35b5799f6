"""The inputs of an aten overload.

`catalogue` keeps each overload's cases on disk. An "operand" is a case's description of one tensor.
"Drawn" cases are those whose sizes are chosen at random. The case of a backward op holds the
arguments of its forward op, whose name is in the argument `BACKWARD_OF`.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ...inputs.call import Call, TensorArg
from ...inputs.distributions import DISTRIBUTIONS
from ...inputs.op_inputs import OpInputs
from ...inputs.signature import Signature
from ...inputs.sizes import Sizes
from ...model.case import FLOATS, INTEGERS, Case, shares_memory
from ...model.errors import HarnessError
from ...model.faults import CaseEndedError, Obstacle, not_checked
from ...project.config import one_of
from . import arguments, case_files, catalogue, families, schemas
from .operands import BACKWARD_OF, forward_op, operands, with_leaves_mapped
from .signature import AtenSignature


class AtenInputs(OpInputs):
    """The inputs of an overload, whose fixed and timed cases are read from the catalogue.

    Its tensors are built together, since those of a backward op come from the forward call, and
    `out` takes the shape of the result.
    """

    dtypes = (*FLOATS, *INTEGERS)
    # There are thousands of overloads, so each gets few combinations of sizes and arguments, and a
    # fifth of the usual number of drawn cases. `listed_cases` already has all the fixed ones.
    gets_many_cases = False
    is_generated_in_advance = True
    random_share = 0.2

    def __init__(self, name: str) -> None:
        self.name, self._op, self.family = name, schemas.overload(name), families.family_of(name)
        self._known_valid: Mapping[Case, bool] = {}

    @functools.cached_property
    def signatures(self) -> Sequence[Signature]:
        """Return the signatures for drawn cases, each starting at sizes that aten accepted."""
        signatures = []
        # Each has an example that aten takes, and the groups of its sizes that may grow together.
        for resizable in catalogue.cases_of(self.name).resizable:
            signature = AtenSignature.of(
                resizable.example, resizable.groups, [resizable.example.dtype]
            )
            for size in signature.sizes:
                signature = signature.replace_size(size.name, minimum_drawn=size.example)
            signatures.append(signature)
        return signatures

    def signature(self, case: Case) -> Signature:
        return _signature_of(case.replace(seed=0, layouts=()), case.id)

    def listed_cases(self) -> Mapping[Case, bool]:
        """Return the cases that are not random, each with whether `--profile quick` runs it."""
        self._known_valid = catalogue.cases_of(self.name).fixed
        return self._known_valid

    def listed_timed_cases(self, seed: int, small: bool) -> Sequence[Case]:
        cases = catalogue.cases_of(self.name)
        return cases.timed_small if small else cases.timed

    def call(self, case: Case) -> Call:
        unseeded = case.replace(seed=0) if case.seed else case
        return _call_of(unseeded, unseeded.id)

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        """Return the values on the CPU, since the device's own aten may be what is being judged."""
        with _refusal_ends_the_case():
            return arguments.tensor_values(case)

    def is_valid(self, case: Case) -> bool:
        """Return whether the case's tensors can be made, and the call has one right result."""
        if case in self._known_valid:
            return True
        if families.is_undefined(case):
            return False
        if any(operand.below == 0 and operand.numel for operand in operands(case).values()):
            return False  # it needs indices into an empty dim; `below` is their upper limit
        if not arguments.needs_aten_call(case) and not case.layouts:
            return True
        try:
            tensors = self.call(case).tensors
        except CaseEndedError:
            return False
        # A layout may make elements share memory only if the op does not write them, and if any
        # values will do. That rules out indices, masks, and what a forward op has computed.
        written = schemas.written_names(self._op)
        for index, tensor in enumerate(tensors):
            comes_from_forward = index and case.arg(BACKWARD_OF)
            is_constrained = tensor.values != case.values or comes_from_forward
            if shares_memory(case.layout(index)) and (is_constrained or tensor.name in written):
                return False
        return True

    def special_distributions(self, case: Case) -> Sequence[str]:
        return families.special_distributions(case)

    def drawn_distributions(self, case: Case) -> Sequence[str]:
        """Return the special input distributions that a drawn case may have, which are none."""
        return ()  # aten has not been asked about them at other sizes

    def with_dtype(self, case: Case, dtype: str) -> Case:
        """Return the case in another dtype. For an integer dtype, its scalars become integers."""
        if dtype in FLOATS or case.dtype not in FLOATS:
            # The input distribution "ends" has the extreme values of an integer dtype.
            is_for_integers = case.values == "ends" and dtype in FLOATS
            return case.replace(dtype=dtype, values="normal" if is_for_integers else case.values)
        known = schemas.parameters(forward_op(case))

        def as_integer(name: str, leaf: str, value: Any) -> Any:
            if schemas.type_name(known[name]) != "number":
                return value
            if type(value) is float:
                return math.ceil(abs(value))
            return abs(value) if type(value) is int and dtype in ("uint8", "bool") else value

        return with_leaves_mapped(case, as_integer).replace(dtype=dtype)

    def with_fitting_strides(self, case: Case) -> Case:
        """Return the case, with "transposed" for any explicit strides that no longer fit."""
        with contextlib.suppress(CaseEndedError):  # such a case is not valid anyway
            return super().with_fitting_strides(case)
        return case

    def size_names(self, case: Case) -> list[str]:
        return list(self.signature(case).size_named)

    def elements(self, case: Case) -> int:
        """Return the element count of the case's largest tensor."""
        return max([case.numel, *(operand.numel for operand in operands(case).values())])

    def work(self, case: Case) -> int:
        """Return a rough count of the terms that the op computes, such as M * K * N for `mm`."""
        sizes = {*case.shape, *(n for operand in operands(case).values() for n in operand.shape)}
        return max(self.elements(case), math.prod(sizes))

    def row_length(self, case: Case) -> int:
        return math.prod(case.shape[-1:])

    def selected_dims(self, case: Case) -> Any:
        return case.arg("dim")

    def call_text(self, case: Case) -> str:
        def text_of(value: Any) -> str:
            return f"[{', '.join(map(text_of, value))}]" if isinstance(value, list) else str(value)

        parts = (
            text_of(value) if isinstance(value, TensorArg) else f"{name}={text_of(value)}"
            for name, value in schemas.by_name(self._op, *self.call(case).described()).items()
        )
        forward = f", after {case.arg(BACKWARD_OF)}" if case.arg(BACKWARD_OF) else ""
        return f"{self.name}({', '.join(parts)}){forward}"

    def describe(self) -> dict[str, Any]:
        return {"signatures": [str(self._op._schema)], "family": self.family}

    def case_of_shape(self, shape: Sizes | Sequence[int] | None, dtype: str) -> Case:
        """Return the plainest case whose first tensor has this shape, or raise HarnessError."""
        refusal = HarnessError(f"no call of {self.name} in the catalogue takes the shape {shape}")
        if isinstance(shape, Mapping) or not self.signatures:
            raise refusal
        try:
            return super().case_of_shape(shape, dtype).replace(dtype=dtype)
        except HarnessError:
            raise refusal from None

    def with_keywords(self, case: Case, keywords: Mapping[str, Any]) -> Case:
        if unknown := set(keywords) - set(schemas.parameters(self._op)):
            raise HarnessError(f"{self.name} has no argument {min(unknown)}")
        return case.with_args(**keywords)

    def with_distribution(self, case: Case, distribution: str) -> Case:
        known = {*DISTRIBUTIONS, "specials", "ends", "repeated"}
        return case.replace(values=one_of("input distribution", distribution, known))

    def case_of_row(self, shape: Sizes | Sequence[int], dtype: str, row: Mapping[str, str]) -> Case:
        """Return the case for a row of a cases file. `row` has the text of each column."""
        return case_files.case_of_row(self, shape, dtype, row)


@contextlib.contextmanager
def _refusal_ends_the_case() -> Iterator[None]:
    """End the case as not checked if aten refuses a call that is needed to make its tensors."""
    try:
        yield
    except arguments.RefusedError as error:
        reason = f"the reference raises {error}".partition("\n")[0]
        raise not_checked(reason, Obstacle.REFERENCE_REFUSES) from error


# The id of the case is part of these caches' keys, since 1, 1.0 and True are equal.


@functools.lru_cache(maxsize=2048)
def _signature_of(case: Case, case_id: str) -> Signature:
    return AtenSignature.of_case(case, AtenInputs.dtypes)


@functools.lru_cache(maxsize=2048)
def _call_of(case: Case, case_id: str) -> Call:
    """Return the case's call as the dispatcher passes it, with the case's tensor layouts."""
    indices = itertools.count()

    def laid_out(tensor: TensorArg) -> TensorArg:
        index = next(indices)
        if index and _is_saved_by_forward(case, tensor):
            return tensor
        return dataclasses.replace(tensor, layout=case.layout(index))

    with _refusal_ends_the_case():
        dispatched = schemas.as_dispatched(
            schemas.overload(case.op), arguments.describe_arguments(case)
        )
    return Call.of(*pytree.tree_map_only(TensorArg, laid_out, dispatched))


def _is_saved_by_forward(case: Case, tensor: TensorArg) -> bool:
    """Return whether a backward op's tensor comes from the forward op, and so is never strided."""
    forward = case.arg(BACKWARD_OF)
    if not forward or families.family_of(forward) == families.Family.POINTWISE:
        return False
    given = {"self", "input", *schemas.parameters(schemas.overload(forward))}
    return tensor.name.partition("[")[0] not in {
        *given,
        *schemas.out_names(schemas.overload(case.op)),
    }
