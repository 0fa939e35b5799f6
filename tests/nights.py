"""Stored nightly runs of a mock GPU."""

import contextlib
import datetime

from harness.model.case import Case
from harness.model.faults import Outcome, failed
from harness.model.header import Version
from harness.model.record import Record
from harness.store.folder import RunWriter, new_run


def timing(us, aten=100.0, spread=0.002, method="mock"):
    return {
        **{"time_us": us, "time_low_us": us * (1 - spread), "time_high_us": us * (1 + spread)},
        **{"aten_time_us": aten, "speedup": aten / us, "share_of_copy": 45 / us, "method": method},
        **{"bytes_moved": 10**8, "gbps": 1e5 / us},
    }


def store_night(store, day, us=50.0, again=None, error=0.1, impl="ops", wrong="", **header):
    """Store a night of two cases: the first is as the arguments say, and the second never changes.

    `us` and `again` are its two timings, and `wrong` the text of its fault. `shrunk` adds a third
    case, which fails. `more` holds further fields of its first timing.
    """
    shrunk, more = header.pop("shrunk", False), header.pop("more", {})
    figures = {name: header.pop(name) for name in ("aten", "spread", "method") if name in header}
    started = datetime.datetime(2026, 1, 1) + datetime.timedelta(day)
    version = Version(commit=f"commit{day}", source_hash=header.pop("source", f"hash{day}"))
    facts = {"command": "nightly", "device": "mock", "evidence": "measured", "torch": "2.11"}
    facts |= {"started": started.isoformat(), "implementations": {impl: version}, **header}
    with contextlib.closing(RunWriter(new_run(store, "cuda", **facts))) as writer:

        def add(measure, size, outcome, **figures):
            case = Case("prod", (size,))
            writer.append(Record.of(measure, impl, case, facts["evidence"], outcome, **figures))

        right = Outcome("pass", error_ratio=error, max_abs_error=error)
        if us:
            add("accuracy", 1, failed("wrong_value", wrong) if wrong else right)
            add("latency", 1, right, **timing(us, **figures), **more)
            add("confirmation", 1, right, **timing(again or us, **figures))
        if shrunk:
            add("accuracy", 3, failed("wrong_value", wrong))
        add("latency", 2, right, **timing(60.0))
        writer.finish()
    return writer.run


def store_sweep(store, day, kernel=1.0, machine=1.0, aten=1.0, method="mock", errors=0, **header):
    """Store ten timed cases of two ops. `kernel` scales the times of `prod`, and `machine` all."""
    started = datetime.datetime(2026, 1, 1) + datetime.timedelta(day)
    version = Version(commit=f"commit{day}", source_hash=f"hash{day}")
    facts = {"command": "nightly", "device": "mock", "evidence": "measured", "profile": "long"}
    facts |= {"started": started.isoformat(), "implementations": {"ops": version}, **header}
    with contextlib.closing(RunWriter(new_run(store, "cuda", **facts))) as writer:
        for number in range(10):
            op, dtype = ("prod", "logsumexp")[number % 2], ("float16", "bfloat16")[number // 2 % 2]
            us, case = (50 + number) * machine, Case(op, (number + 1,), dtype)
            figures = timing(us * (kernel if op == "prod" else 1), 2 * us * aten, method=method)
            outcome = Outcome("error", reason="no room") if number < errors else Outcome("pass")
            for measure in ("latency", "confirmation"):
                writer.append(Record.of(measure, "ops", case, "measured", outcome, **figures))
        writer.finish(not errors)
    return writer.run
