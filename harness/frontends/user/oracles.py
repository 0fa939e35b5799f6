"""Building the oracle that judges one call of a user's op."""

import dataclasses
import functools
from collections.abc import Callable

import torch

from ...inputs.domains import PLAIN
from ...judging.gradient_case import PreparedGradientCase
from ...judging.oracles.nan_reach import nan_reach
from ...judging.oracles.oracle import Oracle, Tolerance
from ...judging.oracles.shadow import ShadowOracle
from ...judging.oracles.two_sample import TwoSampleOracle
from ...judging.prepared_case import PreparedCase
from ...model.case import GRADIENT
from .parts import parts_of
from .scaled import ScaledOracle

# The input element counts at which an op that draws random numbers is sampled with many calls.
_ELEMENTS_FOR_MANY_CALLS = range(2**10, 2**14)


def distribution_oracle(prepared: PreparedCase, tolerance: Tolerance) -> Oracle:
    """Return an oracle that compares the distribution of random results with the reference's."""
    case, common = prepared.case, (prepared.reference, prepared.values, tolerance)
    if isinstance(prepared, PreparedGradientCase):
        # The argument after `common` is `thorough`: whether to sample with many calls.
        return TwoSampleOracle(*common, False, prepared.gradient_names, prepared.grad_outputs)
    is_plain = not case.layouts and case.values == PLAIN and not case.scenario
    return TwoSampleOracle(*common, is_plain and prepared.elements in _ELEMENTS_FOR_MANY_CALLS)


def bound_oracle(
    prepared: PreparedCase, tolerance: Tolerance, scale: Callable[..., torch.Tensor] | None
) -> Oracle:
    """Return an oracle that bounds each element's error. `scale` is the op's `scale=`, if any.

    It gives the size of each element's terms, which widens the bound, except in a gradient case.
    """
    shadow_args = (
        prepared.reference,
        # A large call is judged in slices. Most calls are one part.
        lambda: parts_of(prepared),
        dataclasses.replace(tolerance, is_reference=False),  # it never fails against itself
        prepared.device_results,
    )
    if scale and prepared.case.scenario != GRADIENT:
        return ScaledOracle(scale, prepared, *shadow_args)
    forward = prepared.forward if isinstance(prepared, PreparedGradientCase) else prepared
    # This finds the elements to which another algorithm may rightly spread an input's NaN.
    find_nan_reach = functools.partial(
        nan_reach, forward.reference, prepared.reference, prepared.values, len(forward.values)
    )
    gradients, grad_outputs = dict(prepared.gradient_names), prepared.grad_outputs
    return ShadowOracle(*shadow_args, prepared.keep, gradients, find_nan_reach, grad_outputs)
