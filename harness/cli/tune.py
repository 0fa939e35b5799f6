"""`harness tune`: find faster launch plans for `ops` on this card, and save them."""

from typing import Any

from ..config import load_settings
from ..implementations import OURS
from ..runner import tune as tuning
from .terminal import print_json, progress_bars, say, show_table


def tune(as_json: bool, **flags: Any) -> int:
    settings = load_settings({"against": "", "ray": "", "devices": ""}, **flags, impl=[OURS])
    with progress_bars() as bars:
        tuned = tuning.tune(settings, bars)
    table, times, picked = tuned.table, tuned.times_us, tuned.picked
    rows = [
        {"problem": k, "plan": dict(p), "gain": gain} for k, (p, gain) in sorted(picked.items())
    ]
    if as_json:
        counts = {"tried": len(times), "rejected": times.count(None)}
        print_json({"table": str(table), **counts, "plans": rows, "exit_status": 0})
        return 0
    if gains := [(key, f"{gain:.2f}x") for key, (_, gain) in sorted(picked.items()) if gain > 1]:
        show_table(["problem", "gain over the built-in plan"], gains)
    say(f"{len(times)} plans tried, {times.count(None)} rejected; {len(gains)} problems gain.")
    say(f"ops now loads {table}; delete it to go back", "bold")
    return 0
