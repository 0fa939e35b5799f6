"""The bound of an op that says, with `scale=`, how large the terms of each element are.

A bound is the error that an element of a result may have. `ShadowOracle` derives the usual one from
float64 runs of the reference with added noise, and yields it in pieces: slices of the result that
fit in memory.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._prims_common import is_expandable_to

from ...judging.oracles.bound import flatten
from ...judging.oracles.noise import finite
from ...judging.oracles.oracle import Piece
from ...judging.oracles.shadow import ShadowOracle
from ...judging.prepared_case import PreparedCase
from ..builtin.rounding import FIXED_ROUNDINGS, accumulator


class ScaledOracle(ShadowOracle):
    """The usual bound, widened by 8 * eps * the size that `scale=` gives to each element."""

    def __init__(
        self, scale: Callable[..., Any], prepared: PreparedCase, *shadow_args: Any
    ) -> None:
        super().__init__(*shadow_args)
        self._size_of_terms, self._prepared = scale, prepared

    def pieces(self) -> Iterator[Piece]:
        """Yield the expected values, with bounds widened by the user's scale of the terms."""
        values = self._prepared.values
        float64_inputs = [x.double() if x.is_floating_point() else x for x in values]
        args, kwargs = self._prepared.call.bind([x.clone() for x in float64_inputs])
        result = self._prepared.spec.reference(*args, **kwargs)
        args, kwargs = self._prepared.call.bind(float64_inputs)  # as they were before the call
        term_size = finite(torch.as_tensor(self._size_of_terms(result, *args, **kwargs))).abs()
        # The factor is 8, and eps is that of the dtype in which a kernel should accumulate.
        extra_error = FIXED_ROUNDINGS * accumulator(values[0].dtype).eps * term_size
        extra_errors = {
            name: extra_error.expand(x.shape)
            for name, x in flatten(result).items()
            if torch.is_tensor(x) and x.is_floating_point()
            if is_expandable_to(extra_error.shape, x.shape)
        }
        for piece in super().pieces():
            # 2.0 poses as a failing error ratio, which makes the piece run further shadows.
            while piece.refine(2.0):  # the widened piece cannot add shadows later, so add all now
                pass
            widened = {
                name: dataclasses.replace(x, allowed=x.allowed + extra_errors[name][x.piece])
                for name, x in piece.expected.items()
                if name in extra_errors
            }
            yield Piece({**piece.expected, **widened})
