"""An aten overload as an op. Its reference is itself on the CPU; its schema gives its effects."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...judging.contract import Contract, Form
from ...judging.oracles.bound import RESULT
from ...judging.oracles.known_distribution import KnownDistributionOracle
from ...judging.oracles.oracle import HALF_ACCUMULATOR, TF32, Oracle, Results, Tolerance
from ...judging.oracles.shadow import Part, ShadowOracle
from ...judging.oracles.trace import outputs_of, record
from ...judging.oracles.two_sample import TwoSampleOracle
from ...judging.problem import CPU, META, Problem
from ...judging.spec import Arithmetic, Spec
from ...model.case import Case
from ...model.faults import NO_ROOM, Obstacle, not_checked
from ..user.cost import count_on_meta
from . import families, schemas
from .calls import AtenCalls
from .sampling import distribution_of

_SHADOW_BYTES, _MOST_ELEMENTS = 128, 2**26
_ASKED, _SPARE_BYTES = 2**20, 4096
# What a card's aten says of a call that only the CPU takes: it has no such kernel, an argument must
# stay on the host, or a norm's statistics must be float32.
_FOR_THE_CPU = re.compile("Could not run|on cpu|Float but (got|found)", re.IGNORECASE)
_THOROUGH = range(2**10, 2**14)


class AtenProblem(Problem):
    spec: "AtenOp"

    @functools.cached_property
    def _open(self) -> set[str]:
        """The results that may hold anything."""
        op, call = self.spec.op, self.call
        places = families.unspecified(self.spec.name, schemas.by_name(op, call.args, call.kwargs))
        outs = (name for at, name in enumerate(schemas.outs(op)) if at in places)
        return {*(f"{RESULT}[{at}]" for at in places), *(f"{name} after the call" for name in outs)}

    def tensors(self, device: torch.device, layout: str = "") -> list[torch.Tensor]:
        """For the reference and the timer. Some of aten's kernels write past a strided `out`."""
        return super().tensors(device, "contiguous" if schemas.outs(self.spec.op) else layout)

    @functools.cached_property
    def contract(self) -> Contract:
        contract = self._contract_on(CPU)
        if self.adapter.on_gpu and not contract.raises and self.case.dtype != "float32":
            on_the_card = self._observe(self.adapter.device, "contiguous")[0]
            if on_the_card.no_kernel:
                return on_the_card
        forms = {name: form for name, form in contract.forms.items() if name not in self._open}
        if self.spec.family == families.NORM and self.case.dtype.endswith("16"):
            # What is saved for the backward pass is float32 on a card, and may be half on the CPU.
            forms |= {
                n: Form(f.shape, None)
                for n, f in list(forms.items())[1:]
                if "backward" not in self.spec.name and f.dtype != torch.float32
            }
        effects, written = contract.effects, self.spec.written
        changes = {
            *effects.changes,
            *(at for at, x in enumerate(self.call.tensors) if x.name in written),
        }
        effects = dataclasses.replace(effects, changes=tuple(sorted(changes)))
        may_raise = contract.may_raise or self._refuses_layouts()
        return dataclasses.replace(contract, forms=forms, effects=effects, may_raise=may_raise)

    def may_raise(self, error: BaseException) -> bool:
        if self.contract.may_raise or not self.adapter.on_gpu:
            return self.contract.may_raise
        if self._open and "not resizable" in str(error):  # a card saves more in an `out`
            return True
        return bool(
            _FOR_THE_CPU.search(self._observe(self.adapter.device, "contiguous")[0].message)
        )

    def _refuses_layouts(self) -> bool:
        """Of a call with `out`, whose contract is asked of contiguous tensors."""
        if not (self.case.layouts and schemas.outs(self.spec.op)) or self.elements > _ASKED:
            return False
        tensors = super().tensors(CPU)
        for tensor in tensors:
            memory = tensor.untyped_storage()
            memory.resize_(2 * memory.nbytes() + tensor.nbytes + _SPARE_BYTES)
        args, kwargs = self.call.bind(tensors, None, CPU)
        try:
            with torch.random.fork_rng(devices=[]):
                self.spec.op(*args, **kwargs)
        except RuntimeError:
            return True
        return False

    @functools.cached_property
    def forms(self) -> dict[str, Form]:
        return {
            n: form for n, form in vars(Problem)["forms"].func(self).items() if n not in self._open
        }

    def results(self, returned: Any, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        named = super().results(returned, tensors).items()
        return {
            name: x
            for name, x in named
            if name not in self._open and name not in self.contract.others
        }


class AtenOp(Spec):
    strict_refusals = False
    problem_type = AtenProblem

    def __init__(self, name: str) -> None:
        self.name, self.op, self.inputs = name, schemas.overload(name), AtenCalls(name)
        self.family = families.family_of(name)
        self.own_arithmetic = frozenset(
            schemas.overload(n).overloadpacket.__name__ for n in schemas.siblings(name)
        )
        arguments = self.op._schema.arguments
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        return self.op(*args, **kwargs)

    def for_compiler(self) -> Callable[..., Any]:
        return self.op

    def adapt(self, implementation: Any) -> Callable[..., Any]:
        """Whatever a kernel returns, its callers get the arguments that the schema names."""
        if not (targets := self._targets):
            return implementation

        @functools.wraps(implementation)
        def call(*args: Any, **kwargs: Any) -> Any:
            implementation(*args, **kwargs)
            named = schemas.by_name(self.op, args, kwargs)
            return tuple(map(named.get, targets)) if len(targets) > 1 else named[targets[0]]

        return call

    @functools.cached_property
    def _targets(self) -> list[str]:
        returned = self.op._schema.returns
        writes = all(each.alias_info and each.alias_info.is_write for each in returned)
        return (schemas.outs(self.op) or self.written[:1]) if writes else []

    def _reference(self, problem: Problem, tensors: list[torch.Tensor]) -> Results:
        """On the CPU, and by way of the functional form, whose roundings are known."""
        args, kwargs = problem.call.bind(tensors, None, CPU)
        pure, named = schemas.functional(self.op), schemas.by_name(self.op, args, kwargs)
        if pure is self.op or self.family in (families.RANDOM, families.CREATION):
            return problem.results(self.op(*args, **kwargs), tensors)
        names = dict(zip(schemas.parameters(self.op), schemas.parameters(pure), strict=False))
        args, kwargs = schemas.as_dispatched(
            pure, {names[n]: x for n, x in named.items() if n in names}
        )
        try:
            results = dict(zip(self._targets, outputs_of(pure(*args, **kwargs)), strict=True))
        except RuntimeError as error:
            raise not_checked(
                f"its functional form raises {error}", Obstacle.REFERENCE_REFUSES
            ) from error
        pairs = zip(problem.call.tensors, tensors, strict=True)
        after = [
            x if results.get(arg.name) is None else results[arg.name].to(x.dtype)
            for arg, x in pairs
        ]
        return problem.results(None if len(results) == 1 else [None] * len(results), after)

    def oracle(self, problem: Problem, tolerance: Tolerance) -> Oracle:
        reference = functools.partial(self._reference, problem)
        sizes = (torch.Size(form.shape).numel() for form in problem.forms.values())
        if max(problem.elements, *sizes, 0) > _MOST_ELEMENTS:
            raise not_checked(f"{NO_ROOM}: the reference's shadows are on the CPU", Obstacle.MEMORY)
        if torch.Tag.nondeterministic_seeded in self.op.tags:
            arguments = schemas.by_name(self.op, *problem.call.bind(problem.values))
            if distribution := distribution_of(self.name, arguments):
                return KnownDistributionOracle(distribution, problem.case, max_calls=12)
            with torch.random.fork_rng(devices=[]):
                if record(reference, problem.values).random_steps:
                    thorough = problem.elements in _THOROUGH and not problem.case.layouts
                    return TwoSampleOracle(
                        reference, problem.values, tolerance, thorough, check_seeding=True
                    )
        own = self._precision(problem)
        tolerance = dataclasses.replace(tolerance, precision=(*tolerance.precision, *own))
        parts = [Part(problem.values, {})]
        return ShadowOracle(reference, lambda: parts, tolerance, problem.own_results, problem.keep)

    def _precision(self, problem: Problem) -> tuple[str, ...]:
        """What PyTorch's own kernels allow themselves."""
        if re.search("conv(?!ert)", self.name) and problem.adapter.convolves_in_tf32():
            return (TF32,)
        scatters = re.search(r"::_?(scatter|index_(add|put|reduce)|put)", self.name)
        return (HALF_ACCUMULATOR,) if scatters and problem.case.dtype.endswith("float16") else ()

    def oracle_bytes(self, case: Case) -> int:
        return _SHADOW_BYTES * self.inputs.elements(case)

    def arithmetic(self, problem: Problem) -> Arithmetic | None:
        if self.family != families.PRODUCT:
            return None
        count = count_on_meta(lambda: problem.reference(problem.tensors(META)))
        return Arithmetic(count.flops, count.product_flops, problem.case.dtype) if count else None

    def has_gradient(self, case: Case) -> bool:
        return False
