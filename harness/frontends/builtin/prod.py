"""`prod(x, *, dtype=None)` and `prod_dim(x, dim, keepdim=False, *, dtype=None)`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from hypothesis import strategies as st

from ...inputs import random_cases as strategies
from ...inputs.layouts import place
from ...inputs.pieces import PIECE
from ...model.case import FLOATS, INTEGERS, Case
from . import fixed
from .rounding import accumulator, extended, finite, gradient_error, total
from .row_spec import Backward, Bound, RowSpec

_CASTS = (None, None, None, "float32", "float64", "float16", "bfloat16", "int64", "int32")
_EXTREME = ("swing", "overflow", "underflow")
# Roundings that fall either way add up to this many times the root of their number, in eps.
_DRIFTING, _DRIFT_LIMIT = "drifting", 4


class ProdDim(RowSpec):
    name = "prod_dim"
    positional: tuple[str, ...] = ("dim", "keepdim")
    dtypes = FLOATS + INTEGERS
    recipes = (
        *("near_one", "powers_of_two", "swing", "zero_factor", "inf_factor", "nan_factor"),
        *("overflow", "underflow"),
    )
    reduces = casts = in_any_pieces = True

    def reference(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.prod(*args, **kwargs)

    def result_dtype(self, case: Case) -> str:
        return case.arg("dtype", case.dtype if case.dtype in FLOATS else "int64")

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        dtype, dims, x = getattr(torch, self.result_dtype(case)), self.dims(case), inputs[0]
        if len(dims) != 1:
            x, dims = x.reshape(-1), (0,)
        pieces = [piece.to(dtype) for piece in x.split(PIECE, dims[0])]
        if not dtype.is_floating_point:
            ref = _product([piece.long() for piece in pieces], dims[0]).to(dtype).long()
            return Bound(ref, torch.zeros_like(ref, dtype=torch.float64))
        if dtype == torch.float64:
            ref = extended(lambda x: x.prod(dims, keepdims=True), x.to(dtype))
        else:
            ref = _product((piece.double() for piece in pieces), dims[0])
        # Multiplying by a power of two is exact, so only the other factors count.
        mantissas = (piece.double().frexp().mantissa.abs() for piece in pieces)
        rounding = torch.stack([total(m > 0.5, dims) for m in mantissas]).sum(0).double()
        acc = accumulator(dtype)
        error = rounding / 2
        if self.follows_reference(case):  # the worst case would allow any result
            error = error.minimum(_DRIFT_LIMIT * rounding.sqrt())
        slack = error * acc.eps * finite(ref).abs() + acc.tiny
        return Bound(ref, slack, exact=(rounding == 0) & (ref.to(dtype) == ref))

    def follows_reference(self, case: Case) -> bool:
        return case.values == _DRIFTING

    def gradient_slack(self, case: Case, at: Backward, tensor: int) -> torch.Tensor:
        """aten's is `g * output / x`, where the output and the quotient are rounded."""
        error = gradient_error(at.inputs[0], self.dims(case), roundings=1)
        return error * finite(at.gradients[0]).abs()

    def recipes_for(self, case: Case) -> Sequence[str]:
        to_float = self.result_dtype(case) in FLOATS
        if case.dtype in FLOATS:
            other = {"bool": ("truthy",), "uint8": ()}.get(self.result_dtype(case), ("signed",))
            return self.recipes if to_float else ("small", *other)
        return ("powers_of_two",) if to_float else ("odd", "small", "powers_of_two")

    def is_valid(self, case: Case) -> bool:
        # A factor that is repeated along the row could overflow in one order and not in another.
        strides = place(case.shape, case.layout(0)).strides
        repeats = math.prod(case.shape[dim] for dim in self.dims(case) if not strides[dim])
        if self.result_dtype(case) in FLOATS and repeats > (1 if case.values in _EXTREME else 3):
            return False
        if case.values == _DRIFTING:
            return case.dtype == self.result_dtype(case) == "float32"
        return case.values.replace("zero_factors", "zero_factor") in self.recipes_for(case)

    def arguments(self, case: Case) -> st.SearchStrategy[Mapping[str, Any]]:
        dim, keepdim = strategies.dims(len(case.shape)), st.sampled_from([None, False, True])
        along = {"dim": dim, "keepdim": keepdim} if self.positional else {}
        return st.fixed_dictionaries({"dtype": st.sampled_from(_CASTS), **along})

    def fixed_cases(self) -> Iterator[Case]:
        yield from super().fixed_cases()
        yield self.case((3, 8)).replace(layouts=["expanded"])
        for dtype in FLOATS:
            for shape, dim in (((1, 4), 1), ((2, 70001), 1), ((1030, 6), 0), ((70001, 2), 0)):
                yield self.case(shape, dim, dtype).replace(values="swing")
        for source in ("float32", "float16", "int8", "int64", "bool"):
            for dtype in (*_CASTS[3:], "int8", "bool"):
                case = self.case((3, 9), 1, source).with_args(dtype=dtype)
                recipes = self.recipes_for(case)[: 1 if dtype in FLOATS else None]
                yield from (case.replace(values=recipe) for recipe in recipes)
        for source, dtype in (("float32", "float16"), ("float16", "float32")):
            yield from (case.with_args(dtype=dtype) for case in fixed.path_cases(self, source))
        yield from (self.case(shape, 0, "int8") for shape in ((), (0, 3), (2,)))
        if self.positional:
            yield from (case.replace(keepdim=True) for case in fixed.path_cases(self))
            for sizes, dim in (((3, 5, 7), 1), ((3, 5, 7), -1), ((7,), 0), ((), 0), ((0, 3), 0)):
                yield self.case(sizes, dim).replace(keepdim=True)
        yield self.case((40 * 2**20,)).replace(values=_DRIFTING)


class Prod(ProdDim):
    name = "prod"
    positional = ()

    def standard_cases(self) -> Iterator[Case]:
        return fixed.standard_flat_cases(self)


def _product(pieces: Any, dim: int) -> torch.Tensor:
    return torch.stack([piece.prod(dim, keepdim=True) for piece in pieces]).prod(0)
