"""The table of which invariants hold for which ops.

An invariant is a property beyond one call's values, such as determinism. A `InvariantResult` says whether one
holds for one op, and whether the user promised that it would.
"""

import collections
from collections.abc import Sequence

from reports.groups import abbreviated_list
from reports.verdict import HOLDS, title_of_invariant

from ..model.case import BATCH_INVARIANT, CUDA_GRAPH, DETERMINISTIC, LARGE_SIZES
from ..runs.results.invariants import INVARIANTS, InvariantResult
from .terminal import say, show_table

_MAX_ROWS = 40  # with more ops, they are counted
_MAX_DETAILS = 8  # with more explanations than this, none is printed
# These may fail without being reported as a bug, unless they were promised.
_MAY_NOT_HOLD = (DETERMINISTIC, BATCH_INVARIANT, CUDA_GRAPH)


def _show_rows(impl: str, facts: Sequence[InvariantResult], columns: Sequence[str]) -> None:
    """Print a row for each op and a column for each invariant, or only counts if ops are many."""
    cells = {(fact.op, fact.invariant): HOLDS[fact.holds] for fact in facts}
    ops = list(dict.fromkeys(fact.op for fact in facts))
    if len(ops) <= _MAX_ROWS:
        rows = [[op, *(cells.get((op, column), "-") for column in columns)] for op in ops]
    else:
        counts = collections.Counter((column, cell) for (_, column), cell in cells.items())
        rows = [
            [f"ops with {cell}", *(str(counts[c, cell]) for c in columns)]
            for cell in HOLDS.values()
        ]
    show_table([f"{impl}: invariants", *map(title_of_invariant, columns)], rows)


def _show_details(facts: Sequence[InvariantResult]) -> None:
    """Say why an entry is not "yes", unless that is already reported as a bug (a finding)."""
    ops_by_detail = collections.defaultdict(list)
    for fact in facts:
        has_finding = fact.promised or fact.invariant not in _MAY_NOT_HOLD
        if fact.holds is None or not (fact.holds or has_finding):
            entry = f"{title_of_invariant(fact.invariant)} ({HOLDS[fact.holds]})"
            ops_by_detail[f"{entry}: {fact.detail}"].append(fact.op)
    if len(ops_by_detail) > _MAX_DETAILS:
        say("`--json` says what each entry rests on.")
        return
    for detail, ops in ops_by_detail.items():
        say(f"{abbreviated_list(ops)}, {detail}")


def show_invariants(facts: Sequence[InvariantResult]) -> None:
    """Print a table for each implementation, and why an entry is not "yes"."""
    for impl in dict.fromkeys(fact.impl for fact in facts):
        its_facts = [fact for fact in facts if fact.impl == impl]
        columns = [name for name in INVARIANTS if any(f.invariant == name for f in its_facts)]
        say()
        _show_rows(impl, its_facts, columns)
        _show_details(its_facts)
        if len({fact.evidence for fact in its_facts}) > 1:
            say(f"The column of {title_of_invariant(LARGE_SIZES)} comes from the interpreter.")
