"""aten's contract for a case: the dtype of its result, or the kind of its exception."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..cases.layouts import lay_out
from ..model.case import Case, strides_in
from ..model.faults import Fault
from ..specs.rows.row_spec import Spec

_KINDS = (IndexError, TypeError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Contract:
    dtype: torch.dtype | None = None
    raises: type[Exception] | None = None
    no_kernel: bool = False  # aten merely lacks this dtype, so a sound result is right too


def contract_of(spec: Spec, case: Case) -> Contract:
    """Ask aten on the CPU, with every size cut to 2: neither answer depends on more."""
    small = case.replace(shape=[min(size, 2) for size in case.shape])
    small = small.replace(layouts=[_small(layout) for layout in case.layouts])
    values = spec.inputs(small, torch.device("cpu"))
    tensors = [lay_out(tensor, small.layout(index)) for index, tensor in enumerate(values)]
    args, kwargs = spec.call_args(small, tensors)
    try:
        with torch.random.fork_rng(devices=[]):
            return Contract(dtype=spec.aten(*args, **kwargs).dtype)
    except _KINDS as error:
        kind = next(kind for kind in _KINDS if isinstance(error, kind))
        return Contract(raises=kind, no_kernel="not implemented for" in str(error))


def _small(layout: str) -> str:
    strides = strides_in(layout)
    return layout if not strides else "expanded" if 0 in strides else "stepped"


def shape_fault(result: Any, shape: tuple[int, ...], device: torch.device) -> Fault | None:
    """What keeps `result` from being compared with a reference at all."""
    if not isinstance(result, torch.Tensor):
        return Fault("wrong_shape", f"a {type(result).__name__}", "a tensor")
    if tuple(result.shape) != shape:
        return Fault("wrong_shape", f"shape {tuple(result.shape)}", f"shape {shape}")
    if result.device.type != device.type or result.is_complex():
        return Fault("wrong_shape", f"{result.dtype} on {result.device}", f"a result on {device}")
    return None


def form_faults(spec: Spec, result: torch.Tensor, dtype: torch.dtype) -> Iterator[Fault]:
    if result.dtype != dtype:
        yield Fault("wrong_dtype", str(result.dtype), str(dtype))
    if spec.contiguous_output and not result.is_contiguous():
        yield Fault("wrong_layout", f"strides {result.stride()}", "a contiguous result")
