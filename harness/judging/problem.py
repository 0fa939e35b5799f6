"""One call, with all that can be known of it before an implementation runs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..devices.vendors.adapters import Adapter
from ..inputs.call import Call, TensorArg
from ..inputs.layouts import blank, lay_out
from ..model.case import GRADIENT, HUGE, Case, shares_memory
from .contract import Contract, Form, observe
from .oracles.bound import RESULT, as_tensor, flatten
from .oracles.oracle import Oracle, Results, Tolerance
from .spec import Spec

CPU, META = torch.device("cpu"), torch.device("meta")
# Past these, the contract is asked of tensors that have no values.
_CPU_ELEMENTS, _CPU_WORK = 2**22, 2**28
_DENSE = ("contiguous", "transposed", "permuted")
_SIGNS_OF_A_GAP = ("not implemented", "notimplemented", "cuda", "backend", "device")

Function = Callable[..., Any]


class Problem:
    def __init__(self, spec: Spec, case: Case, adapter: Adapter, keep: bool = False) -> None:
        """If `keep`, what the oracle works out is kept, for several implementations to share."""
        self.spec, self.case, self.adapter, self.keep = spec, case, adapter, keep
        self._oracles: dict[Tolerance, Oracle] = {}
        self._own: list[Results | None] = []

    def replace(self, **changes: Any) -> "Problem":
        return problem_of(self.spec, self.case.replace(**changes), self.adapter, self.keep)

    @functools.cached_property
    def reseeded(self) -> "Problem":
        """The same call with other values."""
        return self.replace(seed=self.case.seed + 1)

    @functools.cached_property
    def call(self) -> Call:
        return self.spec.inputs.call(self.case)

    @functools.cached_property
    def elements(self) -> int:
        return self.spec.inputs.elements(self.case)

    @functools.cached_property
    def values(self) -> list[torch.Tensor]:
        return self.spec.inputs.make_tensors(self.case, self.adapter.reference_device)

    def tensors(self, device: torch.device, layout: str = "") -> list[torch.Tensor]:
        """New inputs, in their own layouts or all in this one."""
        args = self.call.tensors
        if device == META:
            return [blank(a.shape, layout or a.layout, getattr(torch, a.dtype), META) for a in args]
        pairs = zip(self.values, args, strict=True)
        return [lay_out(values.to(device), layout or arg.layout) for values, arg in pairs]

    def bind(self, function: Function, tensors: Sequence[Any], generator: Any = None) -> Function:
        """The call, ready to be made."""
        args, kwargs = self.call.bind(tensors, generator, self.adapter.device)
        return functools.partial(function, *args, **kwargs)

    def results(self, returned: Any, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """By name: what the call returned, and each argument that it is to change."""
        effects, named = self.contract.effects, flatten(returned)
        for name in effects.returns:
            named.pop(name, None)
        return named | {self.changed_name(place): tensors[place] for place in effects.changes}

    def changed_name(self, place: int) -> str:
        alone = self.contract.effects.returns == {RESULT: place}
        return RESULT if alone else f"{self.call.tensors[place].name} after the call"

    @functools.cached_property
    def forms(self) -> dict[str, Form]:
        """Of the `results`."""
        effects, args = self.contract.effects, self.call.tensors
        forms = {n: form for n, form in self.contract.forms.items() if n not in effects.returns}
        for at in effects.changes:
            forms[self.changed_name(at)] = Form(args[at].shape, getattr(torch, args[at].dtype))
        return forms

    def reference(self, tensors: Sequence[torch.Tensor]) -> Results:
        return self.results(self.bind(self.spec.reference, tensors)(), tensors)

    def oracle(self, tolerance: Tolerance) -> Oracle:
        if tolerance not in self._oracles:
            self._oracles[tolerance] = self.spec.oracle(self, tolerance)
        return self._oracles[tolerance]

    def own_results(self) -> Results | None:
        """The reference's, on the device and in the call's dtypes, if they can be had."""
        if self._own:
            return self._own[0]
        results = None
        if self.elements < HUGE // 2:
            # Some of torch's kernels for cards crash on memory that is not dense and aligned.
            risky = self.adapter.on_gpu and any(a.layout not in _DENSE for a in self.call.tensors)
            layout = "contiguous" if self.contract.may_raise or risky else ""
            tensors = self.tensors(self.adapter.device, layout)
            with contextlib.suppress(Exception):  # this back end may have no kernel, or no room
                found = self.reference(tensors)
                if all(as_tensor(found[n]).shape == form.shape for n, form in self.forms.items()):
                    results = found
        if self.keep:
            self._own = [results]
        return results

    @functools.cached_property
    def contract(self) -> Contract:
        """Asked of the reference on the CPU, at the call's own shape."""
        small = self.elements <= _CPU_ELEMENTS and self.spec.inputs.work(self.case) <= _CPU_WORK
        device = CPU if small else META
        contract = self._contract_on(device)
        # The meta device has no values, and the CPU lacks some kernels that a card has.
        on_card_alone = self.adapter.on_gpu and not self.spec.strict_refusals
        signs = any(sign in contract.message.lower() for sign in _SIGNS_OF_A_GAP)
        if contract.raises and (device == META or (on_card_alone and signs)):
            return self._contract_on(self.adapter.device)
        return contract

    def may_raise(self, error: BaseException) -> bool:
        """Whether it is right for an implementation to refuse the call so."""
        return self.contract.may_raise

    def _contract_on(self, device: torch.device) -> Contract:
        contract, results = self._observe(device)
        layouts = [arg.layout for arg in self.call.tensors]
        if contract.raises and set(layouts) - {"contiguous"}:
            plain, _ = self._observe(device, "contiguous")
            if not plain.raises and not any(
                shares_memory(layouts[p]) for p in plain.effects.changes
            ):
                return dataclasses.replace(plain, may_raise=True)
        effects = contract.effects
        if effects.aliases:
            # What is a view of one layout alone, as `reshape` is, may be a copy.
            tensors = self.tensors(device, "stepped")
            other, returned = observe(lambda t: self.bind(self.spec.reference, t)(), tensors)
            leaves = flatten(returned)
            views = {
                name: place
                for name, place in effects.aliases.items()
                if other.effects.aliases.get(name) == place and leaves[name] is not tensors[place]
            }
            return dataclasses.replace(contract, effects=dataclasses.replace(effects, views=views))
        if device == self.adapter.device and not (contract.raises or effects.changes):
            self._own = [flatten(results)]
        return contract

    def _observe(self, device: torch.device, layout: str = "") -> tuple[Contract, Any]:
        with torch.random.fork_rng(devices=[]):
            return observe(
                lambda t: self.bind(self.spec.reference, t)(), self.tensors(device, layout)
            )

    @property
    def bytes_moved(self) -> int:
        """Each input read once, and each result that is no view written once."""
        read = sum(_bytes(arg) for arg in self.call.tensors if arg.values)
        forms = (f for n, f in self.forms.items() if n not in self.contract.effects.views)
        return read + sum(torch.Size(f.shape).numel() * f.dtype.itemsize for f in forms if f.dtype)


def _bytes(arg: TensorArg) -> int:
    return arg.numel * getattr(torch, arg.dtype).itemsize


def problem_of(spec: Spec, case: Case, adapter: Adapter, keep: bool = False) -> Problem:
    from .gradient_problem import GradientProblem

    kind = GradientProblem if case.scenario == GRADIENT else spec.problem_type or Problem
    return kind(spec, case, adapter, keep)
