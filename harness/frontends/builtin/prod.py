"""`prod(x, *, dtype=None)` and `prod_dim(x, dim, keepdim=False, *, dtype=None)`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...inputs.layouts import place
from ...inputs.parameters import Choice
from ...inputs.pieces import PIECE
from ...model.case import FLOATS, INTEGERS, Case
from ..rows import table, timed_table
from .op import KEEPDIM, Backward, Bound, BuiltInOp
from .rounding import accumulator, finite, gradient_error, in_extended_precision, row_sums

# The values of `dtype=`. None is repeated, so that it is drawn more often.
_CASTS = (None, None, None, "float32", "float64", "float16", "bfloat16", "int64", "int32")
_EXTREME = ("swing", "overflow", "underflow")  # input distributions with huge or tiny factors
_DRIFTING = "drifting"  # factors so near 1 that their products round down more often than up
# The errors of n unbiased roundings are taken to add up to at most this times eps * sqrt(n).
_RANDOM_WALK_LIMIT = 4


class ProdDim(BuiltInOp):
    name = "prod_dim"
    positional: tuple[str, ...] = ("dim", "keepdim")
    dtypes = FLOATS + INTEGERS
    distributions = (
        *("near_one", "powers_of_two", "swing", "zero_factor", "inf_factor", "nan_factor"),
        *("overflow", "underflow"),
    )
    options: tuple[Choice, ...] = (KEEPDIM, Choice("dtype", _CASTS, is_option=True))
    reduces = True
    needs_whole_rows = False

    def reference(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.prod(*args, **kwargs)

    def result_dtype(self, case: Case) -> str:
        return case.arg("dtype", case.dtype if case.dtype in FLOATS else "int64")

    def expect(self, case: Case, *inputs: torch.Tensor) -> Bound:
        """Return the exact product of some whole rows, and the error allowed in each.

        An integer product must be exact, and wraps on overflow. A float product may have half an
        eps of error for each factor that is not a power of two.
        """
        dtype, dims, x = getattr(torch, self.result_dtype(case)), self.row_dims(case), inputs[0]
        if len(dims) != 1:
            x, dims = x.reshape(-1), (0,)
        pieces = [piece.to(dtype) for piece in x.split(PIECE, dims[0])]
        if not dtype.is_floating_point:
            exact_values = _product([piece.long() for piece in pieces], dims[0]).to(dtype).long()
            return Bound(exact_values, torch.zeros_like(exact_values, dtype=torch.float64))
        if dtype == torch.float64:
            exact_values = in_extended_precision(lambda x: x.prod(dims, keepdims=True), x.to(dtype))
        else:
            exact_values = _product((piece.double() for piece in pieces), dims[0])
        # Multiplying by a power of two is exact, so only the other factors count.
        mantissas = (piece.double().frexp().mantissa.abs() for piece in pieces)
        inexact_factors = torch.stack([row_sums(m > 0.5, dims) for m in mantissas]).sum(0).double()
        # `acc` is the `torch.finfo` of the dtype in which a kernel should multiply.
        acc = accumulator(dtype)
        roundings = inexact_factors / 2
        if case.values == _DRIFTING:  # with so many factors, the worst case would allow any result
            roundings = roundings.minimum(_RANDOM_WALK_LIMIT * inexact_factors.sqrt())
        slack = roundings * acc.eps * finite(exact_values).abs() + acc.tiny
        return Bound(
            exact_values,
            slack,
            exact=(inexact_factors == 0) & (exact_values.to(dtype) == exact_values),
        )

    def follows_reference(self, case: Case) -> bool:
        """Return whether a result outside the bound passes if aten's on the device is no better."""
        return case.values == _DRIFTING

    def gradient_slack(self, case: Case, backward: Backward, index: int) -> torch.Tensor:
        """Return the error allowed in the gradient, beyond one ulp.

        It covers aten's `grad * output / x`, which rounds both of its steps.
        """
        error = gradient_error(backward.inputs[0], self.row_dims(case), roundings=1)
        return error * finite(backward.gradients[0]).abs()

    def suited_distributions(self, case: Case) -> Sequence[str]:
        """Return the input distributions that suit the case's dtypes, the simplest first."""
        to_float = self.result_dtype(case) in FLOATS
        if case.dtype in FLOATS:
            other = {"bool": ("truthy",), "uint8": ()}.get(self.result_dtype(case), ("signed",))
            return self.distributions if to_float else ("small", *other)
        return ("powers_of_two",) if to_float else ("odd", "small", "powers_of_two")

    def is_valid(self, case: Case) -> bool:
        """Return whether the case's input distribution suits its dtypes and its layout."""
        if not super().is_valid(case):
            return False
        # A stride of 0 repeats a factor along the row, which could then overflow in one order of
        # multiplication and not in another.
        strides = place(case.shape, case.layout(0)).strides
        repeats = math.prod(case.shape[dim] for dim in self.row_dims(case) if not strides[dim])
        if self.result_dtype(case) in FLOATS and repeats > (1 if case.values in _EXTREME else 3):
            return False
        if case.values == _DRIFTING:
            return case.dtype == self.result_dtype(case) == "float32"
        return case.values.replace("zero_factors", "zero_factor") in self.suited_distributions(case)

    def extra_cases(self) -> Iterator[Case]:
        """Yield the hand-picked cases of any op over rows, and some with casts and huge factors."""
        yield from super().extra_cases()
        yield self.case((3, 8)).replace(layouts=["expanded"])
        for dtype in FLOATS:
            for shape, dim in (((1, 4), 1), ((2, 70001), 1), ((1030, 6), 0), ((70001, 2), 0)):
                yield self.case(shape, dim, dtype).replace(values="swing")
        for source in ("float32", "float16", "int8", "int64", "bool"):
            for dtype in (*_CASTS[3:], "int8", "bool"):
                case = self.case((3, 9), 1, source).with_args(dtype=dtype)
                distributions = self.suited_distributions(case)[: 1 if dtype in FLOATS else None]
                yield from (case.replace(values=distribution) for distribution in distributions)
        # `kernel_path_cases` has one shape for each code path of a kernel.
        for source, dtype in (("float32", "float16"), ("float16", "float32")):
            yield from (
                case.with_args(dtype=dtype) for case in table.kernel_path_cases(self, source)
            )
        yield from (self.case(shape, 0, "int8") for shape in ((), (0, 3), (2,)))
        if self.positional:  # `prod_dim` takes `dim` and `keepdim`, and `prod` does not
            yield from (case.replace(keepdim=True) for case in table.kernel_path_cases(self))
            for sizes, dim in (((3, 5, 7), 1), ((3, 5, 7), -1), ((7,), 0), ((), 0), ((0, 3), 0)):
                yield self.case(sizes, dim).replace(keepdim=True)
        yield self.case((40 * 2**20,)).replace(values=_DRIFTING)


class Prod(ProdDim):
    name = "prod"
    positional = ()
    options = ProdDim.options[1:]

    def standard_cases(self) -> Iterator[Case]:
        """Yield the cases that every benchmark of this op times."""
        return timed_table.standard_flat_cases(self)


def _product(pieces: Any, dim: int) -> torch.Tensor:
    """Return the product along `dim` of a tensor that is given in pieces along that dim."""
    return torch.stack([piece.prod(dim, keepdim=True) for piece in pieces]).prod(0)
