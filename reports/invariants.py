"""Which invariants hold for which ops on one device or in one run, as a table.

A "no" is red if it is a fault. For determinism and batch invariance, it is a fault only if the
invariant is `promised`, which means that the user has declared that it holds.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from .grid import RED, colour_column, hint_column
from .page import Section
from .tables import FAILING, Side
from .verdict import HOLDS, title_of_invariant

_COLUMNS = ["impl", "op", "invariant", "holds", "promised", "evidence", "detail"]
# The order of the page's columns, which is that of the terminal's.
_ORDER = ("deterministic", "batch_invariant", "isolation", "cuda_graph", "training", "large_sizes")
_LEGEND = (
    '"?" means that the invariant could not be checked, and "-" that it does not apply. Each '
    "cell's tooltip and the CSV file say what it rests on."
)


def invariants_table(side: Side) -> pd.DataFrame:
    """Return a row for each implementation, op and invariant, as the CSV file has them."""
    ops = set(side.table["op"])
    facts = [{**f, "holds": HOLDS[f["holds"]]} for f in side.invariants if f["op"] in ops]
    return pd.DataFrame(facts, columns=_COLUMNS)


def invariants_section(side: Side, links: Sequence[Path]) -> Iterator[Section]:
    """Yield a table with a row for each op and a column for each invariant, if any was tried."""
    facts = invariants_table(side)
    if facts.empty:
        return
    rows: dict[tuple[str, str], dict[str, str]] = {}
    titles = list(map(title_of_invariant, sorted(set(facts["invariant"]), key=_ORDER.index)))
    failing = side.table[side.table["status"].isin(FAILING)]
    with_faults = set(zip(failing["impl"], failing["op"], failing["invariant"], strict=True))
    for fact in facts.itertuples():
        row = rows.setdefault((fact.impl, fact.op), dict.fromkeys(titles, "-"))
        title = title_of_invariant(fact.invariant)
        row[title] = fact.holds
        # Hidden columns hold each cell's tooltip (its hint) and its colour.
        row[hint_column(title)] = f"{fact.evidence}: {fact.detail}"
        must_hold = fact.promised or (fact.impl, fact.op, fact.invariant) in with_faults
        row[colour_column(title)] = RED if must_hold and fact.holds == "no" else ""
    table = pd.DataFrame({"impl": impl, "op": op, **row} for (impl, op), row in rows.items())
    yield Section("Invariants", [_LEGEND], table.fillna(""), links=links)
