"""The table of which invariants hold for which ops.

An invariant is `promised` if the user has declared that it holds. A result's `holds` is None if
that could not be checked.
"""

import collections
from collections.abc import Sequence

from reports.groups import abbreviated_list
from reports.verdict import HOLDS, title_of_invariant

from ..model.case import BATCH_INVARIANT, CUDA_GRAPH, DETERMINISTIC, LARGE_SIZES
from ..runs.results.invariants import INVARIANTS, InvariantResult
from .terminal import say, show_table

_MAX_ROWS = 40  # with more ops than this, only counts are printed
_MAX_DETAILS = 8  # with more explanations than this, none is printed
# These may fail without being reported as a bug, unless they were promised.
_MAY_NOT_HOLD = (DETERMINISTIC, BATCH_INVARIANT, CUDA_GRAPH)


def _show_rows(impl: str, results: Sequence[InvariantResult], columns: Sequence[str]) -> None:
    """Print a row for each op and a column for each invariant, or only counts if ops are many."""
    cells = {(result.op, result.invariant): HOLDS[result.holds] for result in results}
    ops = list(dict.fromkeys(result.op for result in results))
    if len(ops) <= _MAX_ROWS:
        rows = [[op, *(cells.get((op, column), "-") for column in columns)] for op in ops]
    else:
        counts = collections.Counter((column, cell) for (_, column), cell in cells.items())
        rows = [
            [f"ops with {cell}", *(str(counts[c, cell]) for c in columns)]
            for cell in HOLDS.values()
        ]
    show_table([f"{impl}: invariants", *map(title_of_invariant, columns)], rows)


def _show_details(results: Sequence[InvariantResult]) -> None:
    """Say why an entry is not "yes", unless that is already reported as a bug (a finding)."""
    ops_by_detail = collections.defaultdict(list)
    for result in results:
        has_finding = result.promised or result.invariant not in _MAY_NOT_HOLD
        if result.holds is None or not (result.holds or has_finding):
            entry = f"{title_of_invariant(result.invariant)} ({HOLDS[result.holds]})"
            ops_by_detail[f"{entry}: {result.detail}"].append(result.op)
    if len(ops_by_detail) > _MAX_DETAILS:
        say("`--json` says what each entry rests on.")
        return
    for detail, ops in ops_by_detail.items():
        say(f"{abbreviated_list(ops)}, {detail}")


def show_invariants(results: Sequence[InvariantResult]) -> None:
    """Print a table for each implementation, and why an entry is not "yes"."""
    for impl in dict.fromkeys(result.impl for result in results):
        impl_results = [result for result in results if result.impl == impl]
        columns = [name for name in INVARIANTS if any(r.invariant == name for r in impl_results)]
        say()
        _show_rows(impl, impl_results, columns)
        _show_details(impl_results)
        if len({result.evidence for result in impl_results}) > 1:
            say(f"The column of {title_of_invariant(LARGE_SIZES)} comes from the interpreter.")
