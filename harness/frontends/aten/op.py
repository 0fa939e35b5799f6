"""An aten overload as an op. Its reference is the same overload on the CPU.

Siblings are overloads with the same base name, such as `add`, `add_` and `add.out`. The functional
one writes no argument.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...judging.cost import count_on_meta
from ...judging.oracles.known_distribution import KnownDistributionOracle
from ...judging.oracles.oracle import Oracle, Results, Tolerance
from ...judging.oracles.shadow import Part, ShadowOracle
from ...judging.oracles.trace import record
from ...judging.oracles.two_sample import TwoSampleOracle
from ...judging.prepared_case import CPU, META, PreparedCase
from ...judging.spec import Arithmetic, Spec
from ...model.case import Case
from ...model.faults import HALF_ACCUMULATOR, NO_ROOM, TF32, Obstacle, not_checked
from . import families, schemas
from .families import Family
from .inputs import AtenInputs
from .prepared_case import PreparedAtenCase
from .sampling import distribution_of

_SHADOW_BYTES_PER_ELEMENT = 128
_MAX_ELEMENTS = 2**26  # in an input or a result; a larger case is not checked
# An op that draws random numbers is called many times on inputs with this many elements.
_ELEMENTS_FOR_MANY_CALLS = range(2**10, 2**14)


class AtenOp(Spec):
    """An overload with all that is needed to check it: its inputs, reference and oracle."""

    strict_refusals = False  # an implementation need not raise wherever aten does
    prepared_case_type = PreparedAtenCase

    def __init__(self, name: str) -> None:
        self.name, self.op, self.inputs = name, schemas.overload(name), AtenInputs(name)
        self.family = families.family_of(name)
        siblings = map(schemas.overload, schemas.siblings(name))
        # An implementation that calls one of these ops is leaving its work to aten.
        self.own_arithmetic = frozenset(sibling.overloadpacket.__name__ for sibling in siblings)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)

    def for_compiler(self) -> Callable[..., Any]:
        """Return the reference as `torch.compile` is to trace it."""
        return self.op

    def adapt(self, implementation: Any) -> Callable[..., Any]:
        """Return a function that, like the dispatcher, returns the arguments that the op writes."""
        if not (names := self._returned_names):
            return implementation

        @functools.wraps(implementation)
        def call(*args: Any, **kwargs: Any) -> Any:
            implementation(*args, **kwargs)
            named_args = schemas.by_name(self.op, args, kwargs)
            return tuple(map(named_args.get, names)) if len(names) > 1 else named_args[names[0]]

        return call

    @functools.cached_property
    def _returned_names(self) -> list[str]:
        """Return the names of the arguments that the schema returns, if it returns only those."""
        returned = self.op._schema.returns
        writes = all(each.alias_info and each.alias_info.is_write for each in returned)
        return (schemas.out_names(self.op) or schemas.written_names(self.op)[:1]) if writes else []

    def _reference(self, prepared: PreparedCase, tensors: list[torch.Tensor]) -> Results:
        """Return the results of the functional sibling on the CPU, whose roundings are known.

        The op itself is run if it is functional, draws random numbers or creates a tensor.
        `prepared` is the case with its call built, and `tensors` are the values of that call's
        tensor arguments.
        """
        args, kwargs = prepared.call.bind(tensors, None, CPU)
        functional, named_args = schemas.functional(self.op), schemas.by_name(self.op, args, kwargs)
        if functional is self.op or self.family in (Family.RANDOM, Family.CREATION):
            return prepared.results(self.op(*args, **kwargs), tensors)
        names = dict(zip(schemas.parameters(self.op), schemas.parameters(functional), strict=False))
        args, kwargs = schemas.as_dispatched(
            functional, {names[n]: x for n, x in named_args.items() if n in names}
        )
        try:
            returned = tree_leaves(functional(*args, **kwargs))
            results = dict(zip(self._returned_names, returned, strict=True))
        except RuntimeError as error:
            raise not_checked(
                f"its functional form raises {error}", Obstacle.REFERENCE_REFUSES
            ) from error
        # Each result stands for the argument that the op itself would have written it to. It is
        # therefore passed as a changed argument, and None takes its place among what is returned.
        pairs = zip(prepared.call.tensors, tensors, strict=True)
        tensors_after = [
            x if results.get(arg.name) is None else results[arg.name].to(x.dtype)
            for arg, x in pairs
        ]
        return prepared.results(None if len(results) == 1 else [None] * len(results), tensors_after)

    def oracle(self, prepared: PreparedCase, tolerance: Tolerance) -> Oracle:
        """Return a statistical test if the call draws random numbers, and else bounds on error.

        The test is against the op's exact distribution if that is known, and else against draws of
        the reference. A call of a random op may draw nothing, as with dropout outside training.
        """
        reference = functools.partial(self._reference, prepared)
        sizes = (
            torch.Size(result_type.shape).numel() for result_type in prepared.result_types.values()
        )
        if max(prepared.elements, *sizes, 0) > _MAX_ELEMENTS:
            raise not_checked(f"{NO_ROOM}: the reference's shadows are on the CPU", Obstacle.MEMORY)
        if torch.Tag.nondeterministic_seeded in self.op.tags:
            arguments = schemas.by_name(self.op, *prepared.call.bind(prepared.values))
            if distribution := distribution_of(self.name, arguments):
                return KnownDistributionOracle(distribution, prepared.case, max_calls=12)
            with torch.random.fork_rng(devices=[]):
                if record(reference, prepared.values).random_steps:
                    many_calls = (
                        prepared.elements in _ELEMENTS_FOR_MANY_CALLS and not prepared.case.layouts
                    )
                    return TwoSampleOracle(
                        reference, prepared.values, tolerance, many_calls, check_seeding=True
                    )
        precision = self._precision(prepared)
        tolerance = dataclasses.replace(tolerance, precision=(*tolerance.precision, *precision))
        parts = [Part(prepared.values, {})]  # the whole call is judged as one part
        return ShadowOracle(
            reference,
            lambda: parts,
            tolerance,
            prepared.device_results,
            # `keep` says whether to keep the bounds, for other implementations to share.
            prepared.keep,
            dict(prepared.gradient_names),
            grad_outputs=prepared.grad_outputs,
        )

    def _precision(self, prepared: PreparedCase) -> tuple[str, ...]:
        """Return the reduced precisions that PyTorch's own kernels use for this op."""
        if re.search("conv(?!ert)", self.name) and prepared.adapter.convolves_in_tf32():
            return (TF32,)
        scatters = re.search(r"::_?(scatter|index_(add|put|reduce)|put)", self.name)
        return (HALF_ACCUMULATOR,) if scatters and prepared.case.dtype.endswith("float16") else ()

    def oracle_bytes(self, case: Case) -> int:
        return _SHADOW_BYTES_PER_ELEMENT * self.inputs.elements(case)

    def arithmetic(self, prepared: PreparedCase) -> Arithmetic | None:
        """Return the flops of a matmul-like op, or None for other ops or if they are unknown."""
        if self.family != Family.PRODUCT:
            return None
        count = count_on_meta(lambda: prepared.reference(prepared.tensors(META)))
        return Arithmetic(count.flops, count.product_flops, prepared.case.dtype) if count else None

    def has_gradient(self, case: Case) -> bool:
        return False

    def gradient_cases(self) -> Mapping[Case, bool]:
        return {}  # a backward op is an overload of its own
