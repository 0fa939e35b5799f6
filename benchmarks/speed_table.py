"""The tables of docs/performance.md, from a run: `python benchmarks/speed_table.py RUN_FOLDER`.

The peers of `ops` are aten and every other implementation of the run that was right on the case.
"""

import sys
from pathlib import Path

import pandas as pd
import torch

from harness.frontends import BUILT_IN_SPECS
from harness.model.case import Case
from harness.model.record import Measure
from harness.project.implementations import OURS
from harness.store.folder import Run
from reports.tables import geomean

LARGE_BYTES, CACHE_BYTES = 64e6, 50e6
# Of a copy's speed, where a row that is larger than the cache must be read twice.
READ_TWICE = {"log_softmax": 2 / 3, "safe_softmax": 2 / 3, "log_softmax_backward": 3 / 4}


def _limit(case: Case) -> float:
    row_bytes = BUILT_IN_SPECS[case.op].length(case) * getattr(torch, case.dtype).itemsize
    return READ_TWICE.get(case.op, 1.0) if row_bytes > CACHE_BYTES else 1.0


def cases_of(run: Run) -> pd.DataFrame:
    """A row for each case that `ops` was timed on, with its speed over the fastest right peer."""
    table = pd.DataFrame(
        record for record in run.records([]) if record["measure"] == Measure.LATENCY
    )
    believed = table[(table["status"] == "pass") & table["speedup"].notna()]
    ours = believed[believed["impl"] == OURS].set_index("case_id")
    peers = believed[believed["impl"] != OURS].groupby("case_id")["time_us"].min()
    fastest = pd.concat([ours["aten_time_us"], peers.reindex(ours.index)], axis=1).min(axis=1)
    standard = {case.id for spec in BUILT_IN_SPECS.values() for case in spec.standard_cases()}
    share = ours["share_of_copy"].where(ours["bytes_moved"] >= LARGE_BYTES)
    return ours.assign(
        standard=ours.index.isin(standard),
        over_peers=fastest / ours["time_us"],
        share=share,
        share_of_limit=share / [_limit(Case.from_json(case)) for case in ours["case"]],
        peers_share=share * ours["time_us"] / fastest,
        atens_share=share / ours["speedup"],
    )


def _line(name: str, cases: pd.DataFrame) -> str:
    share, over_peers = cases["share"], cases["over_peers"]
    shares = (
        geomean(share),
        share.min(),
        geomean(cases["peers_share"]),
        geomean(cases["atens_share"]),
    )
    speeds = (geomean(over_peers), over_peers.min(), geomean(cases["speedup"]))
    cells = (*(f"{each:.1%}" for each in shares), *(f"{each:.3f}x" for each in speeds))
    return f"| {name} | {len(cases)} | {' | '.join(cells)} |"


def main() -> None:
    titles = "Op|Cases|Share of copy|Worst|Best peer's|aten's|Over the best peer|Worst|Over aten"
    for is_standard, cases in cases_of(Run.open(Path(sys.argv[1]))).groupby("standard"):
        print(f"\n{'Standard' if is_standard else 'Other'} cases\n")
        print(f"| {titles.replace('|', ' | ')} |\n{'|---' * 9}|")
        for op, of_op in [*cases.groupby("op"), ("all", cases)]:
            print(_line(op, of_op))
        short = cases[(cases["share_of_limit"] < 0.7) | (cases["over_peers"] < 0.97)]
        if len(short):
            figures = short[["share", "share_of_limit", "over_peers"]]
            print("\nThe weakest:", figures.round(3).to_string())


if __name__ == "__main__":
    main()
