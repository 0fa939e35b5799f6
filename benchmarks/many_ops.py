"""How long the reports take on a large library: the figures of docs/reference/validation.md.

Run `python benchmarks/many_ops.py FOLDER`. The store that it fills is made up: 500 ops and 200,000
records, half for each of two vendors, with faults in a third of the ops.
"""

import contextlib
import random
import sys
from pathlib import Path

from year_of_runs import time_command

from harness.model.case import FLOATS, INTEGERS, Case
from harness.model.faults import Kind, Outcome, Status, failed
from harness.model.header import Finding, Version
from harness.model.record import Record
from harness.store.folder import RunWriter, new_run

OPS, CASES = 500, 200


def fill(store: Path, vendor: str, ops: int = OPS, cases: int = CASES) -> None:
    """Write one vendor's run. Every 50th case is timed, and the others are checked."""
    rng, findings = random.Random(vendor), {}
    facts = {"command": "run", "device": "made up", "evidence": "measured", "profile": "default"}
    run = new_run(store, vendor, implementations={"library": Version()}, **facts)
    with contextlib.closing(RunWriter(run)) as writer:
        for op in (f"aten::op{number}.Tensor" for number in range(ops)):
            failing_share = rng.choice([0, 0, 0.3])
            for size in range(1, cases + 1):
                args = (("other", f"T[{size}]"), ("self", f"T[37,{size}]"))
                case = Case(op, (37, size), (FLOATS + INTEGERS)[size % 10], args)
                outcome = Outcome(Status.PASS, error_ratio=rng.random(), max_abs_error=rng.random())
                if size % 50 == 0:
                    times = {"time_us": 10 + rng.random(), "aten_time_us": 10.0, "speedup": 1.0}
                    writer.append(
                        Record.of("latency", "library", case, "measured", outcome, **times)
                    )
                    continue
                if rng.random() < failing_share:
                    kind = rng.choice([Kind.WRONG_VALUE, Kind.UNWRITTEN, Kind.RAISED])
                    outcome = failed(kind, f"{rng.random()} at [0, {size}]", "0.5 +- 1e-07")
                    findings[op, kind] = Finding(
                        impl="library",
                        op=op,
                        kind=kind,
                        category=kind.fault_class,
                        case_id=case.id,
                        dtypes=FLOATS,
                        cause=f"cause {size % 9}",
                        repro="",
                    )
                writer.append(Record.of("accuracy", "library", case, "measured", outcome))
        writer.update(findings=tuple(findings.values()))
        writer.finish()


def main(store: Path) -> None:
    for vendor in ("cuda", "ascend"):
        fill(store, vendor)
    time_command(store, "report")
    print(f"the first page has {(store / 'report' / 'index.html').stat().st_size >> 10} KB")
    time_command(store, "compare", "--baseline", "cuda", "--target", "ascend", "--impl", "library")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
