"""Isolation: NaN in one row never reaches a row that the reference keeps clean.

A row is one item of a batch. `Rows` says how a case's tensors are cut along a named size, such as
the batch size, whose rows the reference computes independently.
"""

import math
from collections.abc import Iterator

from ...inputs.parameters import Domain
from ...model.faults import (
    CaseEndedError,
    Fault,
    Kind,
    Obstacle,
    Outcome,
    Status,
    outcome_of,
    skipped,
)
from ..checks.calls import FunctionUnderTest
from ..oracles.bound import label_of
from ..prepared_case import PreparedCase
from .plain_calls import Tensors, plain_call
from .rows import NO_BATCH, Indices, Rows, rows_of


def _fill_rows_with_nan(prepared: PreparedCase, rows: Rows, indices: Indices) -> PreparedCase:
    """Return a copy of the case with NaN in these rows of every float tensor that has the rows.

    A module's parameters and buffers (`Domain.STATE`) are left as they are.
    """
    case, values = prepared.case, []
    for parameter, tensor in zip(rows.parameters(case), prepared.values, strict=True):
        # This is the dim that has the rows and the name of its size, or None.
        found = rows.input_dim(parameter)
        if found and tensor.is_floating_point() and parameter.domain != Domain.STATE:
            (dim, size), dtype = found, tensor.dtype
            slices = tensor.double().unflatten(dim, (rows.sizes(case)[size], -1))
            slices = slices.index_fill(dim, indices[size].to(tensor.device), math.nan)
            tensor = slices.flatten(dim, dim + 1).to(dtype)
        values.append(tensor)
    with_nan = prepared.with_case(case)
    with_nan.values = values
    return with_nan


def cases_with_nan_rows(prepared: PreparedCase) -> Iterator[tuple[PreparedCase, Rows, range]]:
    """Yield copies of the case with NaN in the odd rows, and then in the even rows.

    Each comes with the `Rows` along which it was filled, and the indices of the rows without NaN.
    """
    for rows in rows_of(prepared.spec, prepared.case):
        count = rows.sizes(prepared.case)[rows.size]
        # `first` is the first clean row. A padded length (`is_padding`) has no rows to isolate.
        for first in (0, 1) if count > 1 and not rows.is_padding else ():
            indices = rows.indices(prepared.case, prepared.values, range(1 - first, count, 2))
            yield _fill_rows_with_nan(prepared, rows, indices), rows, range(first, count, 2)


def _nan_leak_fault(
    prepared: PreparedCase, rows: Rows, clean: range, results: Tensors
) -> Fault | None:
    """Return a fault if a `clean` row is not finite where the reference's is, and else None."""
    sizes, indices = rows.sizes(prepared.case), rows.indices(prepared.case, prepared.values, clean)
    actual = {n: x.double() for n, x in rows.cut_results(results, sizes, indices).items()}
    if all(tensor.isfinite().all() for tensor in actual.values()):
        return None
    if (reference_results := prepared.device_results()) is None:
        reason = "a row without NaN is not finite, and the reference cannot run here to compare"
        raise CaseEndedError(skipped(Obstacle.REFERENCE_REFUSES, reason))
    expected = rows.cut_results(dict(reference_results), sizes, indices)
    for name in expected:
        if count := int((~actual[name].isfinite() & expected[name].double().isfinite()).sum()):
            label = label_of(name)
            text = f"NaN in other rows along {rows.size} reaches {count:,} element(s) of {label}"
            hint = "a product with a mask or a weight of 0 keeps NaN, whereas `tl.where` drops it"
            return Fault(Kind.NON_FINITE, text, "finite values, as from the reference", hint)
    return None


def judge_isolation(under_test: FunctionUnderTest, prepared: PreparedCase) -> Outcome:
    """Fill alternate rows with NaN, along each independent size, and look at the rows between."""
    sizes = []
    for with_nan, rows, clean in cases_with_nan_rows(prepared):
        tensors = with_nan.tensors(under_test.adapter.device)
        call = with_nan.bind(under_test.function, tensors)
        made = plain_call(under_test, lambda: rows.prepared.results(call(), tensors), rows.results)  # noqa: B023
        if fault := _nan_leak_fault(with_nan, rows, clean, made.results):
            return outcome_of([fault])
        sizes.append(rows.size)
    if not sizes:
        return NO_BATCH
    return Outcome(
        Status.PASS, reason=f"NaN stays in its row along {', '.join(dict.fromkeys(sizes))}"
    )
