"""The tables of docs/reference/performance.md, from a run.

Usage: `python benchmarks/speed_table.py RUN_FOLDER`.

The peers of `ops` are aten and every other implementation of the run that was right on the case.
"""

import sys
from pathlib import Path

import msgspec
import pandas as pd
import torch

from harness.frontends.loading import BUILT_IN_SPECS
from harness.model.case import Case
from harness.model.record import Measure
from harness.model.settings import DEFAULT_IMPL
from harness.store.folder import Run
from reports.tables import geomean

LARGE_BYTES = 64e6  # only a case that moves this much is compared with a copy
CACHE_BYTES = 50e6  # the L2 cache of an H100
# The best possible share of a copy's speed, when a row is larger than the cache and is read twice.
READ_TWICE = {"log_softmax": 2 / 3, "safe_softmax": 2 / 3, "log_softmax_backward": 3 / 4}


def _limit(case: Case) -> float:
    """Return the best share of a copy's speed that any kernel can reach on this case."""
    row_bytes = BUILT_IN_SPECS[case.op].row_length(case) * getattr(torch, case.dtype).itemsize
    return READ_TWICE.get(case.op, 1.0) if row_bytes > CACHE_BYTES else 1.0


def cases_of(run: Run) -> pd.DataFrame:
    """Return a row for each timed case of `ops`, with its speedup over the fastest correct peer.

    Each `share` is a share of copy. A time with no stored speedup is not credible, and is left out.
    """
    latencies = [record for record in run.records([]) if record.measure == Measure.LATENCY]
    table = pd.DataFrame(msgspec.to_builtins(latencies))
    trusted = table[(table["status"] == "pass") & table["speedup"].notna()]
    ours = trusted[trusted["impl"] == DEFAULT_IMPL].set_index("case_id")
    peers = trusted[trusted["impl"] != DEFAULT_IMPL].groupby("case_id")["time_us"].min()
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
    cells = (*(f"{value:.1%}" for value in shares), *(f"{value:.3f}x" for value in speeds))
    return f"| {name} | {len(cases)} | {' | '.join(cells)} |"


def main() -> None:
    titles = "Op|Cases|Share of copy|Worst|Best peer's|aten's|Over the best peer|Worst|Over aten"
    for is_standard, cases in cases_of(Run.open(Path(sys.argv[1]))).groupby("standard"):
        print(f"\n{'Standard' if is_standard else 'Other'} cases\n")
        print(f"| {titles.replace('|', ' | ')} |\n{'|---' * 9}|")
        for op, of_op in [*cases.groupby("op"), ("all", cases)]:
            print(_line(op, of_op))
        weakest = cases[(cases["share_of_limit"] < 0.7) | (cases["over_peers"] < 0.97)]
        if len(weakest):
            figures = weakest[["share", "share_of_limit", "over_peers"]]
            print("\nThe weakest:", figures.round(3).to_string())


if __name__ == "__main__":
    main()
