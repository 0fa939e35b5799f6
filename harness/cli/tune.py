"""`harness tune`: find faster launch plans for the built-in kernels on this GPU, and save them."""

from typing import Any

from ..model.settings import DEFAULT_IMPL
from ..project.config import load_settings
from ..runs.stages import tune as tuning
from .streams import print_json
from .terminal import progress_bars, say, show_table


def tune(as_json: bool, **flags: Any) -> int:
    """Tune the default implementation's kernels, print the gains, and return the exit status."""
    settings = load_settings(
        {"against": "", "ray": "", "devices": ""}, **flags, impl=[DEFAULT_IMPL]
    )
    with progress_bars() as bars:
        tuned = tuning.tune(settings, bars)
    table, times, rows = tuned.table, tuned.times_us, tuned.picked
    if as_json:
        counts = {"tried": len(times), "rejected": times.count(None)}
        print_json({"table": str(table), **counts, "plans": rows, "exit_status": 0})
        return 0
    if gains := [(row["problem"], f"{row['gain']:.2f}x") for row in rows if row["gain"] > 1]:
        show_table(["problem", "gain"], gains)
    say(f"{len(times)} plans tried, {times.count(None)} rejected; {len(gains)} problems gain.")
    say(f"{DEFAULT_IMPL} now loads {table}; delete it to go back", "bold")
    return 0
