"""`harness tune`: find faster launch plans for `ops` on this card, and save them."""

from typing import Any

from ..config import load_settings
from ..errors import HarnessError
from ..implementations import OURS
from ..model.case import Case
from ..runner import selection
from ..session import Session, require_cases
from ..timing.plans import Tried, pick
from ..workers.worker import Worker, WorkerLostError
from .terminal import print_json, progress_bars, say, show_table

_MOST_JOBS = 8  # each holds a case's tensors on the card


def tune(as_json: bool, **flags: Any) -> int:
    settings = load_settings({"against": "", "ray": "", "devices": ""}, **flags, impl=[OURS])
    with Session(settings, "tune") as session, progress_bars() as bars:
        if not session.on_card:
            raise HarnessError("tuning needs a card: the interpreter's times say nothing of one")
        specs = [spec for spec in session.specs.values() if not spec.random]
        cases = [case for spec in specs for case in selection.latency_cases(settings, spec, True)]
        require_cases(cases := [case for case in cases if not session.lacks_dtype(case)])
        tried: list[Tried] = []
        for title, jobs in (("compile", min(session.jobs, _MOST_JOBS)), ("check and time", 0)):

            def ask(worker: Worker, case: Case, timed: bool = title != "compile") -> Tried:
                try:
                    return worker.ask("try_plans", case, timed, timeout_s=4 * settings.timeout)
                except WorkerLostError:
                    return Tried()

            step = bars(title, len(cases))
            with session.pool([OURS], jobs, timing=jobs == 0) as pool:
                for _, answer in pool.each(ask, cases):
                    tried.append(answer)
                    step()
        if not (picked := pick(tried)):
            raise HarnessError("no plan could be timed; `harness doctor` may say why")
        table = next(each.table for each in tried if each.table)
        with session.pool([OURS], 1) as pool:
            pool.ask("save_plans", table, {key: dict(plan) for key, (plan, _) in picked.items()})

    times = [time for each in tried for time in each.times_us.values()]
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
