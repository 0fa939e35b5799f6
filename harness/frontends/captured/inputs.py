"""The inputs of an op whose cases are real calls.

The case `aten::mm/float32/32x768/call=5f1c09ab77e2/captured` is the call with that key, on the
captured values. The shrinker may give it smaller sizes, which take a slice of those values. It may
also give it generated values, after which nothing private is left in it.

Of a large call, only a part was stored. A case with the argument `part=True` is just that part. Any
other has the call's full sizes, which are filled by repeating the part.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...inputs.call import Call, TensorArg
from ...inputs.domains import PLAIN, resized
from ...inputs.layouts import place
from ...inputs.op_inputs import OpInputs
from ...inputs.parameters import Domain, Scalar, TensorParameter
from ...inputs.signature import Signature
from ...inputs.traits import Trait
from ...judging.oracles.shadow import Part
from ...judging.prepared_case import PreparedCase
from ...model.case import CAPTURED, FLOATS, INTEGERS, Case, overlaps, strides_in
from ...model.errors import HarnessError
from .call import CallWithRepeats, CapturedCall, Cut, SameTensor
from .signature import CapturedSignature, signature_of

_UNREAD = "zeros"  # the values of a tensor that the op does not read
_LEFT_OUT_OF_REPORTS = ("device", "layout", "pin_memory")
_CAPTURED_VALUES = Trait("the call's own values")  # a finding may name this as what the bug needs


class CapturedInputs(OpInputs):
    """The inputs of one op, given a way to look up its calls.

    Parameters:
        call_of: Returns the call that a case's `call=` names.
        most_elements: A call with a larger tensor is shrunk until it has none.
    """

    gets_many_cases = False
    lists_every_dtype = True

    def __init__(
        self, name: str, call_of: Callable[[str], CapturedCall], most_elements: float = math.inf
    ) -> None:
        super().__init__(name, ())
        self.dtypes = (*FLOATS, *INTEGERS)
        self._call_of, self._most_elements = call_of, most_elements
        self._known: dict[tuple[Any, ...], tuple[CapturedCall, CapturedSignature, Signature]] = {}
        self._peaks: dict[CapturedCall, dict[str, int]] = {}

    def _lookup(self, case: Case) -> tuple[CapturedCall, CapturedSignature, Signature]:
        """Return a case's call, and its signatures for generated and for captured values."""
        if (key := (case.arg("call", ""), case.arg("part"))) not in self._known:
            call, most_elements = self._call_of(key[0]), self._most_elements
            if case.arg("part"):
                call, most_elements = call.stored_part(), math.inf
            signature = signature_of(self.name, call, most_elements)
            with_captured_values = dataclasses.replace(signature, traits=(_CAPTURED_VALUES,))
            self._known[key] = call, signature, with_captured_values
        return self._known[key]

    def captured(self, case: Case) -> CapturedCall:
        return self._lookup(case)[0]

    def signature(self, case: Case) -> Signature:
        _, generated, with_captured_values = self._lookup(case)
        return with_captured_values if case.values == CAPTURED else generated

    def case_of(self, key: str = "") -> Case:
        """Return the case that is the call with this key, just as it was made."""
        case = Case(self.name, (), values=CAPTURED).with_args(call=key or None)
        tensors, (dtype,) = self.captured(case).tensors, self.signature(case).dtypes
        shape = tensors[0].shape if tensors else ()
        return case.replace(shape=shape, dtype=dtype, layouts=[t.layout for t in tensors])

    def fitted(self, case: Case, most_elements: int) -> Case:
        """Return the case, shrunk if one of its tensors has more than `most_elements` elements."""
        signature = dataclasses.replace(self._lookup(case)[1], most_elements=most_elements)
        return signature.write_sizes(case, signature.sizes_of(case))

    def is_valid(self, case: Case) -> bool:
        return case.values in (CAPTURED, PLAIN) and self.signature(case).admits(case)

    def case_of_shape(self, shape: Any, dtype: str) -> Case:
        raise HarnessError(f"the cases of {self.name} are captured calls, and take no other shape")

    def arrange(self, case: Case, leaves: list[Any]) -> Call:
        """Return the call that has these flattened arguments."""
        return CallWithRepeats(leaves, self.captured(case).structure)

    def with_fitting_strides(self, case: Case) -> Case:
        """Return the case as it is, where other ops replace strides that its sizes outgrow."""
        return case  # sizes only shrink, so the strides still fit

    def size_names(self, case: Case) -> list[str]:
        return list(self.signature(case).size_named)

    def selected_dims(self, case: Case) -> Any:
        scalars = (p for p in self.signature(case).parameters if isinstance(p, Scalar))
        return next((scalar.value for scalar in scalars if scalar.name == "dim"), None)

    def row_length(self, case: Case) -> int:
        return math.prod(size for t in self.call(case).tensors[:1] for size in t.shape[-1:])

    # Values.

    def uses_captured_values(self, case: Case) -> bool:
        """Return whether any tensor of the case holds what the program computed with."""
        return any(tensor.values == CAPTURED for tensor in self.call(case).tensors)

    def describe_values(self, case: Case, tensor: TensorParameter) -> str:
        """Return the word that a report shows for a tensor's values, such as "captured"."""
        index = self.signature(case).tensors.index(tensor)
        # `load` reads a tensor's stored values. A tensor that the op does not read has none.
        if self.captured(case).tensors[index].load is None:
            return _UNREAD
        # `Domain.EXAMPLE` means that no other values are known to be valid.
        if case.values == CAPTURED or tensor.domain == Domain.EXAMPLE:
            return CAPTURED
        return super().describe_values(case, tensor)

    def make_tensors(self, case: Case, device: torch.device) -> list[torch.Tensor]:
        """Return the values of each tensor: captured, generated, or zeros if it is not read."""
        signature, tensors = self.signature(case), []
        sizes = signature.sizes_of(case)
        is_shrunk = any(sizes[size.name] < size.example for size in signature.sizes)
        for index, (tensor, arg) in enumerate(
            zip(signature.tensors, self.call(case).tensors, strict=True)
        ):
            if arg.values == CAPTURED:
                values = self._captured_slice(case, index).to(device)
            elif arg.values != _UNREAD:
                values = self.make_tensor(case, tensor, index, device)
            else:
                values = torch.zeros(arg.shape, dtype=getattr(torch, arg.dtype), device=device)
            if tensor.domain == Domain.INDICES and tensor.below and is_shrunk:
                # It is not known which dim the indices point into, so they are wrapped to fit
                # every size that was large enough for them before shrinking.
                wide_enough = (s for s in signature.sizes if s.example >= tensor.below.factor)
                if below := min((sizes[size.name] for size in wide_enough), default=0):
                    values = values.where(values < 0, values % below)
            # Elements that share memory must be equal, which captured values already are.
            # `fitted` makes other values so.
            strides = strides_in(arg.layout)
            is_consistent = arg.values == CAPTURED and strides and overlaps(arg.shape, strides)
            tensors.append(values if is_consistent else place(arg.shape, arg.layout).fitted(values))
        return tensors

    def _captured_slice(self, case: Case, index: int) -> torch.Tensor:
        """Return a slice of a tensor's captured values, at the case's sizes.

        The slice is placed so that it includes the call's most extreme value.
        """
        signature, load = self.signature(case), self.captured(case).tensors[index].load
        assert load
        values, tensor = load(), signature.tensors[index]
        shape = tensor.shape(signature.sizes_of(case))
        for dim, size in enumerate(shape):
            if size < values.shape[dim]:
                peak = self._peak_positions(case).get(tensor.dims[dim].names[0], 0)
                start = min(max(peak - size + 1, 0), values.shape[dim] - size)
                values = values.narrow(dim, start, size)
        return resized(values, shape)

    def _peak_positions(self, case: Case) -> dict[str, int]:
        """Return, for each size, where along it the call's most extreme value lies.

        An outlier is what sets real values apart from generated ones, so shrinking keeps it.
        """
        call = self.captured(case)
        if call not in self._peaks:  # if several tensors have a size, the most extreme one decides
            peaks = []
            for captured, tensor in zip(call.tensors, self.signature(case).tensors, strict=True):
                if captured.load and captured.dtype in FLOATS and math.prod(captured.shape):
                    magnitudes = captured.load().abs().nan_to_num(math.inf, 0.0)
                    flat = magnitudes.reshape(-1).argmax()
                    position = map(int, torch.unravel_index(flat, magnitudes.shape or (1,)))
                    peaks.append((float(magnitudes.max()), tensor.dims, list(position)))
            self._peaks[call] = {
                name: at
                for _, dims, position in sorted(peaks, key=lambda peak: peak[0])
                for dim, at in zip(dims, position, strict=False)
                for name in dim.names
            }
        return self._peaks[call]

    def parts_of(self, prepared: PreparedCase) -> Iterator[Part]:
        """Yield the call whole or, if it was stored in part, a part from each of its two ends.

        `prepared` holds the call's tensors. A `Part` is slices of them that can be judged alone,
        with the matching slice of each result.
        """
        captured, shapes = self.captured(prepared.case), [x.shape for x in prepared.call.tensors]
        result_shapes = {name: each.shape for name, each in prepared.result_types.items()}

        def length_of(cut: Cut) -> int:
            if cut.input_dims:
                return cut.length_in(shapes)
            return result_shapes["result"][cut.result_dims["result"]]

        # A cut is an axis, such as the batch, of which only `kept` positions were stored.
        # `is_summed` marks a reduction over those axes, of which no part can be judged alone.
        cuts = [cut for cut in captured.cuts if length_of(cut) > cut.kept]
        if not cuts or captured.is_summed:
            yield Part(prepared.values, {})
            return
        # An input that the call writes counts as a result, and is sliced as that input is.
        changed = {prepared.changed_name(i): i for i in prepared.contract.effects.changes}

        def end_of(size: int, cut: Cut, is_last: bool) -> slice:
            """Return the slice at the start, or at the end, of a dim that lies along the cut."""
            kept = cut.kept * (size // length_of(cut))
            # A causal mask counts from the first query and key, so the part must start with them.
            return (
                slice(size - kept, size)
                if is_last and not (cut.queries or cut.keys)
                else slice(0, kept)
            )

        for is_last in (False, True):
            of_inputs = [[slice(None)] * len(shape) for shape in shapes]
            of_results = {name: [slice(None)] * len(shape) for name, shape in result_shapes.items()}
            for cut in cuts:
                for index, dim in cut.input_dims.items():
                    of_inputs[index][dim] = end_of(shapes[index][dim], cut, is_last)
                for name in of_results.keys() & cut.result_dims.keys():
                    dim = cut.result_dims[name]
                    of_results[name][dim] = end_of(result_shapes[name][dim], cut, is_last)
            of_results |= {name: of_inputs[index] for name, index in changed.items()}
            values = [x[tuple(part)] for x, part in zip(prepared.values, of_inputs, strict=True)]
            yield Part(values, {name: tuple(part) for name, part in of_results.items()})

    def call_text(self, case: Case) -> str:
        """Return the call as text for a report, leaving out the arguments that are None."""
        call, captured = self.call(case), self.captured(case)
        named = dict(zip(captured.names, call.leaves, strict=True))
        parts = []
        for name, leaves in _by_argument(named).items():
            if any(isinstance(leaf, TensorArg | SameTensor) for leaf in leaves.values()):
                parts += [_leaf_text(call.tensors, *item) for item in leaves.items()]
            elif list(leaves) != [name]:
                parts.append(f"{name}={list(leaves.values())}")
            elif leaves[name] is not None and name not in _LEFT_OUT_OF_REPORTS:
                parts.append(_leaf_text(call.tensors, name, leaves[name]))
        return f"{self.name}({', '.join(parts)})"


def _by_argument(named: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Group leaves such as `stride[0]` and `stride[1]` under the name of their argument."""
    groups: dict[str, dict[str, Any]] = {}
    for name, leaf in named.items():
        groups.setdefault(name.partition("[")[0], {})[name] = leaf
    return groups


def _leaf_text(tensors: Sequence[TensorArg], name: str, leaf: Any) -> str:
    if isinstance(leaf, TensorArg):
        return str(leaf)
    if isinstance(leaf, SameTensor):  # the call passes this tensor a second time
        return f"{name}={tensors[leaf.index].name}"
    return f"{name}={' '.join(str(leaf).split())[:40]}"
