"""Which invariants hold for which ops on one device or in one run, as a table.

An invariant is `promised` if the user has declared that it holds. Its cell is red if it then fails.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from .grid import RED, colour_column, hint_column
from .page import Section
from .tables import Side
from .verdict import HOLDS, title_of_invariant

_COLUMNS = ["impl", "op", "invariant", "holds", "promised", "evidence", "detail"]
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
    titles = list(map(title_of_invariant, facts["invariant"].unique()))
    for fact in facts.itertuples():
        row = rows.setdefault((fact.impl, fact.op), dict.fromkeys(titles, "-"))
        title = title_of_invariant(fact.invariant)
        row[title] = fact.holds
        row[hint_column(title)] = f"{fact.evidence}: {fact.detail}"
        row[colour_column(title)] = RED if fact.promised and fact.holds == "no" else ""
    table = pd.DataFrame({"impl": impl, "op": op, **row} for (impl, op), row in rows.items())
    yield Section("Invariants", [_LEGEND], table.fillna(""), links=links)
