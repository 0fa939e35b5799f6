"""Checking results against the reference's contract: their shapes, dtypes and memory."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...model.faults import Fault, Kind
from ..contract import shares_storage
from ..oracles.bound import RESULT, flatten
from ..oracles.fault_messages import result_fault
from ..oracles.oracle import Results
from ..prepared_case import PreparedCase


def shape_fault(prepared: PreparedCase, results: Results) -> Fault | None:
    """Return the fault that keeps `results` from being compared with the reference's, if any.

    A result may be missing or extra, or have another type, layout, shape or device.
    """
    device, contract = prepared.adapter.device, prepared.contract
    # `effects.returns` has the results that are arguments changed in place, and `others` has those
    # that are neither tensors nor numbers, such as None.
    if contract.result_types and not contract.effects.returns:
        wanted = [*prepared.result_types, *contract.others]
        if set(results) - set(wanted) or set(prepared.result_types) - set(results):
            return Fault(Kind.WRONG_SHAPE, _list_names(results), _list_names(dict.fromkeys(wanted)))
    for name, result_type in prepared.result_types.items():
        result = results.get(name)
        if result_type.dtype is None and isinstance(result, int | float):  # a Python number
            continue
        if not isinstance(result, torch.Tensor):
            return result_fault(name, Kind.WRONG_SHAPE, f"a {type(result).__name__}", "a tensor")
        if result.layout != torch.strided or result.is_nested or result.is_quantized:
            layout = "quantised" if result.is_quantized else "sparse"
            layout = "nested" if result.is_nested else layout
            return result_fault(name, Kind.WRONG_SHAPE, f"a {layout} tensor", "a dense one")
        if tuple(result.shape) != result_type.shape:
            return result_fault(
                name, Kind.WRONG_SHAPE, f"shape {tuple(result.shape)}", f"shape {result_type.shape}"
            )
        if result.device.type != device.type or result.is_complex():
            where = f"{result.dtype} on {result.device}"
            return result_fault(name, Kind.WRONG_SHAPE, where, f"a result on {device}")
    return None


def _list_names(results: Results) -> str:
    """Return the names of the results as text for a message."""
    return "one result" if list(results) == [RESULT] else ", ".join(results) or "no result"


def dtype_and_layout_faults(prepared: PreparedCase, results: Results) -> Iterator[Fault]:
    """Yield a fault for each result that has the wrong dtype, or is wrongly not contiguous."""
    for name, result_type in prepared.result_types.items():
        result = results[name]
        if result_type.dtype and result.dtype != result_type.dtype:
            yield result_fault(name, Kind.WRONG_DTYPE, str(result.dtype), str(result_type.dtype))
        must_be_contiguous = (
            prepared.spec.contiguous_results and name in prepared.contract.result_types
        )
        if (
            must_be_contiguous
            and name not in prepared.contract.effects.returns
            and not result.is_contiguous()
        ):
            yield result_fault(
                name, Kind.WRONG_LAYOUT, f"strides {result.stride()}", "a contiguous result"
            )


def effect_faults(
    prepared: PreparedCase, returned: Any, tensors: Sequence[torch.Tensor], versions: Sequence[int]
) -> Iterator[Fault]:
    """Yield the faults of an op that should work in place or return a view.

    Parameters:
        prepared: The call, with the reference's effects.
        returned: What the implementation returned.
        tensors: The tensors that it was given.
        versions: Their version counters before the call.
    """
    effects, args, leaves = prepared.contract.effects, prepared.call.tensors, flatten(returned)
    for name, index in effects.returns.items():
        if leaves.get(name) is not tensors[index]:
            yield result_fault(
                name, Kind.IN_PLACE, "another object than the argument", "the argument itself"
            )
    # `raises_version` says that the op must increment `_version` of each tensor that it changes.
    for index in effects.changes if prepared.spec.raises_version else ():
        if tensors[index].numel() and tensors[index]._version == versions[index]:
            message = "the tensor's version counter did not move, so autograd cannot see the write"
            yield Fault(
                Kind.IN_PLACE,
                message,
                f"torch.autograd.graph.increment_version({args[index].name})",
            )
    for name, index in effects.views.items():
        if torch.is_tensor(leaf := leaves.get(name)) and not shares_storage(leaf, tensors[index]):
            yield result_fault(name, Kind.NOT_A_VIEW, "a copy", f"a view of {args[index].name}")
