"""One call, with all that can be known of it before an implementation runs.

A `Case` only describes a call. A `PreparedCase` makes its tensors, runs the reference to get its
contract, and builds its oracle.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ..devices.vendors.adapters import Adapter
from ..inputs.call import Call, TensorArg
from ..inputs.layouts import blank, lay_out
from ..model import foreign_messages
from ..model.case import GRADIENT, HUGE, Case, shares_memory
from .contract import Contract, ResultType, observe
from .oracles.bound import RESULT, as_tensor, flatten
from .oracles.oracle import Oracle, Results, Tolerance
from .spec import Spec

CPU, META = torch.device("cpu"), torch.device("meta")
# For a larger call, the contract is taken from meta tensors, which have no values.
_MAX_CPU_ELEMENTS = 2**22  # in the largest input
_MAX_CPU_WORK = 2**28  # roughly the number of terms that the reference computes
_DENSE_LAYOUTS = ("contiguous", "transposed", "permuted")

Function = Callable[..., Any]


class PreparedCase:
    """One case of an op on one device: its tensors, its contract and its oracle, made on demand.

    Parameters:
        spec: The op, with its reference and the inputs that it takes.
        case: The description of the call.
        adapter: The interface to the device on which implementations run.
        keep: Whether to keep what the oracle computes, so that several implementations share it.
    """

    def __init__(self, spec: Spec, case: Case, adapter: Adapter, keep: bool = False) -> None:
        self.spec, self.case, self.adapter, self.keep = spec, case, adapter, keep
        self._oracles: dict[Tolerance, Oracle] = {}
        # This holds what `device_results` returns, which may be None, once that is known.
        self._device_results: list[Results | None] = []
        self.runs_on_cpu = False  # whether `contract` was found by a run on the CPU

    def with_case(self, case: Case) -> "PreparedCase":
        """Prepare another case of the same op, on the same device."""
        return prepare_case(self.spec, case, self.adapter, self.keep)

    def replace(self, **changes: Any) -> "PreparedCase":
        """Prepare a copy of this case that differs in these fields or arguments."""
        return self.with_case(self.case.replace(**changes))

    @functools.cached_property
    def reseeded(self) -> "PreparedCase":
        """Return this case with the next seed, so that its inputs have other values."""
        return self.replace(seed=self.case.seed + 1)

    @functools.cached_property
    def call(self) -> Call:
        """Return the call's arguments, with a description in place of each tensor."""
        return self.spec.inputs.call(self.case)

    @functools.cached_property
    def elements(self) -> int:
        """Return the element count of the largest input."""
        return self.spec.inputs.elements(self.case)

    @functools.cached_property
    def values(self) -> list[torch.Tensor]:
        """Return the values of the input tensors. They are cached, so a call must get copies."""
        return self.spec.inputs.make_tensors(self.case, self.adapter.reference_device)

    def tensors(self, device: torch.device, layout: str = "") -> list[torch.Tensor]:
        """Return new copies of the inputs, in the case's layouts, or all in `layout` if given."""
        args = self.call.tensors
        if device == META:
            return [blank(a.shape, layout or a.layout, getattr(torch, a.dtype), META) for a in args]
        pairs = zip(self.values, args, strict=True)
        return [lay_out(values.to(device), layout or arg.layout) for values, arg in pairs]

    def bind(self, function: Function, tensors: Sequence[Any], generator: Any = None) -> Function:
        """Return a function with no arguments that makes the call on these tensors."""
        args, kwargs = self.call.bind(tensors, generator, self.adapter.device)
        return functools.partial(function, *args, **kwargs)

    def results(self, returned: Any, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """Return, by name, what the call returned and each argument that it should change.

        `effects.changes` has the indices of the tensors that the reference changes in place.
        `effects.returns` maps each result that is such a tensor to its index. Such a result is
        listed only once, under its `changed_name`.
        """
        effects, named = self.contract.effects, flatten(returned)
        for name in effects.returns:
            named.pop(name, None)
        return named | {self.changed_name(index): tensors[index] for index in effects.changes}

    @functools.cached_property
    def unspecified(self) -> Collection[str]:
        """Return the names of the results whose values PyTorch leaves unspecified."""
        return ()

    def changed_name(self, index: int) -> str:
        """Return the name under which a changed argument is among the results."""
        is_the_only_result = self.contract.effects.returns == {RESULT: index}
        return RESULT if is_the_only_result else f"{self.call.tensors[index].name} after the call"

    @functools.cached_property
    def result_types(self) -> dict[str, ResultType]:
        """Return the shape and dtype of each of the `results` that is judged, by name."""
        effects, args = self.contract.effects, self.call.tensors
        result_types = {
            n: result_type
            for n, result_type in self.contract.result_types.items()
            if n not in effects.returns
        }
        for index in effects.changes:
            result_types[self.changed_name(index)] = ResultType(
                args[index].shape, getattr(torch, args[index].dtype)
            )
        return {
            name: result_type
            for name, result_type in result_types.items()
            if name not in self.unspecified
        }

    def reference(self, tensors: Sequence[torch.Tensor]) -> Results:
        """Run the reference on these tensors, and return its results by name."""
        return self.results(self.bind(self.spec.reference, tensors)(), tensors)

    @property
    def gradient_names(self) -> list[tuple[str, int]]:
        """Return the name of each result that is a gradient, with the index of its input."""
        return []

    @property
    def grad_outputs(self) -> list[tuple[str, int]]:
        """Return the name of each differentiable result, with the index of its `grad_output`."""
        return []

    def oracle(self, tolerance: Tolerance) -> Oracle:
        """Return the oracle that judges this call's results, given what the user has declared."""
        if tolerance not in self._oracles:
            self._oracles[tolerance] = self.spec.oracle(self, tolerance)
        return self._oracles[tolerance]

    def device_results(self) -> Results | None:
        """Return the reference's results on the device, or None if it cannot compute them there."""
        if self._device_results:
            return self._device_results[0]
        results = None
        if self.elements < HUGE // 2:  # a larger case may leave no memory for them
            # Some of torch's kernels for GPUs crash on memory that is not dense and aligned.
            may_crash = self.adapter.on_gpu and any(
                a.layout not in _DENSE_LAYOUTS for a in self.call.tensors
            )
            layout = "contiguous" if self.contract.may_raise or may_crash else ""
            tensors = self.tensors(self.adapter.device, layout)
            with contextlib.suppress(Exception):  # this back end may have no kernel, or no memory
                computed = self.reference(tensors)
                if all(
                    as_tensor(computed[n]).shape == result_type.shape
                    for n, result_type in self.result_types.items()
                ):
                    results = computed
        if self.keep:
            self._device_results = [results]
        return results

    @functools.cached_property
    def contract(self) -> Contract:
        """Return the contract, by running the reference on the CPU, or on meta tensors if large.

        If it raises there for a reason that may not hold on the device, it is run on the device.
        """
        small = (
            self.elements <= _MAX_CPU_ELEMENTS and self.spec.inputs.work(self.case) <= _MAX_CPU_WORK
        )
        device = CPU if small else META
        contract = self._contract_on(device)
        # The meta device has no values, and the CPU lacks some kernels that a GPU has.
        # With `strict_refusals`, an implementation must raise wherever the reference does.
        may_need_gpu = self.adapter.on_gpu and not self.spec.strict_refusals
        may_work = may_need_gpu and foreign_messages.may_work_on_gpu(contract.message)
        if contract.raises and (device == META or may_work):
            return self._contract_on(self.adapter.device)
        self.runs_on_cpu = device == CPU
        return contract

    def may_raise(self, error: BaseException) -> bool:
        """Return whether an implementation may refuse the call with this exception."""
        return self.contract.may_raise

    def _contract_on(self, device: torch.device) -> Contract:
        """Return the contract that the reference shows on one device.

        Other layouts are tried too. If the reference raises only because the inputs are not
        contiguous, an implementation may either raise or compute. A result must be a view only if
        it is still one when the inputs are strided.
        """
        contract, results = self._observe(device)
        layouts = [arg.layout for arg in self.call.tensors]
        if contract.raises and set(layouts) - {"contiguous"}:
            contiguous, _ = self._observe(device, "contiguous")
            if not contiguous.raises and not any(
                shares_memory(layouts[p]) for p in contiguous.effects.changes
            ):
                return dataclasses.replace(contiguous, may_raise=True)
        effects = contract.effects
        if effects.aliases:
            # A result that is a view for only some layouts, as that of `reshape` is, may be a copy.
            tensors = self.tensors(device, "stepped")  # with gaps between the elements
            strided, returned = observe(lambda t: self.bind(self.spec.reference, t)(), tensors)
            leaves = flatten(returned)
            views = {
                name: index
                for name, index in effects.aliases.items()
                if strided.effects.aliases.get(name) == index and leaves[name] is not tensors[index]
            }
            return dataclasses.replace(contract, effects=dataclasses.replace(effects, views=views))
        if device == self.adapter.device and not (contract.raises or effects.changes):
            self._device_results = [flatten(results)]
        return contract

    def _observe(self, device: torch.device, layout: str = "") -> tuple[Contract, Any]:
        """Run the reference, and return its contract and its result, or None if it raises."""
        with torch.random.fork_rng(devices=[]):
            return observe(
                lambda t: self.bind(self.spec.reference, t)(), self.tensors(device, layout)
            )

    @property
    def bytes_moved(self) -> int:
        """Return the bytes of reading each input once, and writing each result that is no view."""
        # An argument that is only written, such as `out`, has no input distribution (`values`).
        read = sum(_bytes(arg) for arg in self.call.tensors if arg.values)
        views = self.contract.effects.views
        written = sum(
            torch.Size(result.shape).numel() * result.dtype.itemsize
            for name, result in self.result_types.items()
            if result.dtype and name not in views
        )
        return read + written


def _bytes(arg: TensorArg) -> int:
    return arg.numel * getattr(torch, arg.dtype).itemsize


def prepare_case(spec: Spec, case: Case, adapter: Adapter, keep: bool = False) -> PreparedCase:
    """Return a `PreparedCase`, of the subclass that this case or op needs."""
    from .gradient_case import PreparedGradientCase

    if case.scenario == GRADIENT:
        return PreparedGradientCase(spec, case, adapter, keep)
    return (spec.prepared_case_type or PreparedCase)(spec, case, adapter, keep)
