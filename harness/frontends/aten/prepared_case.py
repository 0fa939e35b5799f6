"""The contract of an aten call, allowing for what differs between the CPU's aten and a GPU's."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...judging.contract import Contract, ResultType
from ...judging.oracles.bound import RESULT
from ...judging.prepared_case import CPU, PreparedCase
from ...model import foreign_messages
from . import families, schemas

if TYPE_CHECKING:
    from .op import AtenOp

_MAX_STRIDED_OUT_ELEMENTS = 2**20
_SPARE_BYTES = 4096  # added to a storage, so that a write past its end does no harm


class PreparedAtenCase(PreparedCase):
    """One case of an aten overload, with its tensors and its contract."""

    spec: "AtenOp"

    @functools.cached_property
    def unspecified(self) -> Collection[str]:
        """Return the names of the results that may hold anything, and so are not judged."""
        op = self.spec.op
        indices = families.unspecified(self.spec.name, schemas.by_name(op, *self.call.described()))
        outs = (name for index, name in enumerate(schemas.out_names(op)) if index in indices)
        return {*(f"{RESULT}[{i}]" for i in indices), *(f"{name} after the call" for name in outs)}

    def tensors(self, device: torch.device, layout: str = "") -> list[torch.Tensor]:
        """Return copies of the inputs, all contiguous if the op has an `out` argument.

        Some of aten's kernels write past the end of a strided `out`.
        """
        return super().tensors(device, "contiguous" if schemas.out_names(self.spec.op) else layout)

    @functools.cached_property
    def contract(self) -> Contract:
        """Return the contract that aten shows on the CPU, with these changes.

        If aten has no kernel for the dtype on the GPU, the GPU's refusal is the contract. Results
        that may hold anything are dropped. Each argument that the schema marks as written may
        change. An implementation may raise on a strided `out` if aten does. In half precision, the
        statistics that a norm saves may have any dtype, unless they are float32 on the CPU too.
        """
        contract = self._contract_on(CPU)
        if self.adapter.on_gpu and not contract.raises and self.case.dtype != "float32":
            on_the_gpu = self._observe(self.adapter.device, "contiguous")[0]
            if on_the_gpu.no_kernel:
                return on_the_gpu
        result_types = {
            name: result_type
            for name, result_type in contract.result_types.items()
            if name not in self.unspecified
        }
        is_forward_norm = (
            self.spec.family == families.Family.NORM and "backward" not in self.spec.name
        )
        if is_forward_norm and self.case.dtype.endswith("16"):
            # What is saved for the backward pass is float32 on a GPU, and may be half on the CPU.
            saved = list(result_types.items())[1:]
            result_types |= {
                name: ResultType(saved_type.shape, None)  # None allows any dtype
                for name, saved_type in saved
                if saved_type.dtype != torch.float32
            }
        names = schemas.written_names(self.spec.op)
        written = (index for index, tensor in enumerate(self.call.tensors) if tensor.name in names)
        changes = tuple(sorted({*contract.effects.changes, *written}))
        effects = dataclasses.replace(contract.effects, changes=changes)
        may_raise = contract.may_raise or self._refuses_layouts()
        return dataclasses.replace(
            contract, result_types=result_types, effects=effects, may_raise=may_raise
        )

    def may_raise(self, error: BaseException) -> bool:
        """Return whether an implementation may refuse the call with this exception.

        It may if the contract says so. On a GPU it also may if aten's own op works only on the CPU,
        or if the error is about resizing the `out` of a result that may hold anything.
        """
        if self.contract.may_raise or not self.adapter.on_gpu:
            return self.contract.may_raise
        if self.unspecified and foreign_messages.is_unresizable_out(error):
            return True  # a GPU may need a larger `out` for such a result than the CPU does
        on_the_gpu = self._observe(self.adapter.device, "contiguous")[0]
        return foreign_messages.works_only_on_cpu(on_the_gpu.message)

    def _refuses_layouts(self) -> bool:
        """Return whether aten raises on the strided tensors of a call with `out`.

        Each storage is enlarged first, in case aten writes past its end.
        """
        is_strided_out = self.case.layouts and schemas.out_names(self.spec.op)
        if not is_strided_out or self.elements > _MAX_STRIDED_OUT_ELEMENTS:
            return False
        tensors = super().tensors(CPU)
        for tensor in tensors:
            storage = tensor.untyped_storage()
            storage.resize_(2 * storage.nbytes() + tensor.nbytes + _SPARE_BYTES)
        args, kwargs = self.call.bind(tensors, None, CPU)
        try:
            with torch.random.fork_rng(devices=[]):
                self.spec.op(*args, **kwargs)
        except RuntimeError:
            return True
        return False

    def results(self, returned: Any, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        """Return a call's results by name, except those whose values PyTorch leaves open.

        Results that are neither tensors nor numbers (`contract.others`) are dropped too.
        """
        ignored = {*self.unspecified, *self.contract.others}
        return {n: x for n, x in super().results(returned, tensors).items() if n not in ignored}
