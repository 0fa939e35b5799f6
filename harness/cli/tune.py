"""`harness tune`: find faster launch plans for the built-in kernels on this GPU, and save them.

A plan is one choice of block sizes, warps and splits. The table holds a plan for each kind of
shape, which is a group of inputs with a similar layout and row length.
"""

import math
from typing import Any

from reports.groups import abbreviated_list
from reports.verdict import counted

from ..model.settings import DEFAULT_IMPL
from ..project.config import load_settings
from ..runs.stages import tune as tuning
from .streams import print_json
from .terminal import progress_bars, say, show_table, warn


def tune(as_json: bool, seconds: float | None, candidates: int | None, **flags: Any) -> int:
    """Tune the default implementation's kernels, print the gains, and return the exit status.

    After `seconds`, no further kind of shape is begun. `candidates` limits the plans tried on each.
    """
    settings = load_settings(
        {"against": "", "ray": "", "devices": ""}, **flags, impl=[DEFAULT_IMPL]
    )
    with progress_bars() as bars:
        tuned = tuning.tune(settings, bars, math.inf if seconds is None else seconds, candidates)
    if tuned.untimed:
        warn([f"no plan could be timed on {abbreviated_list(tuned.untimed, 5)}"])
    if as_json:
        counts = {"tried": tuned.tried, "rejected": tuned.rejected, "remaining": tuned.remaining}
        print_json({"table": str(tuned.table), **counts, "plans": tuned.picked, "exit_status": 0})
        return 0
    so_far = f"{tuned.tried} plans tried, {tuned.rejected} rejected"
    if tuned.remaining:
        say(f"{so_far}; still to tune: {counted(tuned.remaining, 'kind')} of shape.")
        say("The table is unchanged. Run the same command again to go on.", "bold")
        return 0
    if gains := [(r["problem"], f"{r['gain']:.2f}x") for r in tuned.picked if r["gain"] > 1]:
        show_table(["kind of shape", "gain"], gains)
    say(f"{so_far}; new tiles for {counted(len(gains), 'kind')} of shape.")
    say(f"{DEFAULT_IMPL} now loads {tuned.table}; delete it to go back", "bold")
    return 0
