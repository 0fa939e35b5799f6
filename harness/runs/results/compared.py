"""What keeps a comparison from being a pass, beyond what each side lacks by itself."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from reports.comparison import Comparison
from reports.groups import some_of
from reports.tables import Side

from ...model.errors import HarnessError
from ...model.faults import Obstacle, Status
from ...model.record import Evidence, Measure
from ...model.settings import Settings
from ...project.implementations import OURS, Implementation, resolve
from ...store.folder import Run
from .coverage import gaps_in
from .verdict import gap_lines


def _current_hash(side: Side, given: str | None) -> str | None:
    """Return the hash of the side's implementation as it is now, if it is on this machine."""
    impl, header = side.subjects[0].impl, Run.open(side.sources[-1].folder).header
    if impl == OURS or given not in (None, impl):
        with contextlib.suppress(HarnessError):  # the code is on another machine
            return resolve([OURS if impl == OURS else str(given)])[0].code_hash()
    path = header.implementations[impl].path or ""
    module = impl if impl.partition(".")[0] == Path(path).stem else ""
    recorded = Implementation(impl, path, module, header.cwd or "")
    return recorded.code_hash() if path and Path(path).exists() else None


def other_code(side: Side, given: str | None) -> Iterator[str]:
    """Yield a doubt if the verdicts that stand for a vendor or a GPU are not of today's code.

    Timings of an earlier version that stand beside current verdicts are only warned of.
    """
    rows = side.table[
        (side.table["evidence"] != Evidence.IMPORTED) & (side.table["source_hash"] != "")
    ]
    verdicts = rows[rows["measure"] == Measure.ACCURACY]
    if (rows := rows if verdicts.empty else verdicts).empty:
        return
    current = _current_hash(side, given)
    other = rows[
        rows["earlier_version"] | (rows["source_hash"] != (current or rows["source_hash"]))
    ]
    if not other.empty:
        runs = [source for source in side.sources if source.run in set(other["run"])]
        kind = "reference run" if all(run.reference for run in runs) else "run"
        yield (
            f"The {kind} of {side.label} is of another version of {side.subjects[0].impl} than "
            f"today's, for {some_of(list(other['op'].unique()))}. Add --run-missing to run today's"
        )


def other_code_than_each_other(baseline: Side, target: Side) -> Iterator[str]:
    """Yield a doubt if two vendors ran different versions of what is one implementation."""
    rows = [side.rows(Measure.ACCURACY) for side in (baseline, target)]
    first, second = (set(each["source_hash"]) - {""} for each in rows)
    if first and second and first.isdisjoint(second):
        yield (
            f"{baseline.label} and {target.label} ran different versions of the code. If that is "
            "meant, give the two run ids"
        )


def missed_on_target(comparison: Comparison) -> list[str]:
    """Return a doubt for each op with groups of cases that only the baseline ran.

    Cases in a dtype that the target's device lacks are not needed.
    """
    target, left = comparison.target, comparison.left_on_target
    absent = left[left["target_status"] == "absent"]
    reasons = dict(zip(absent["case_id"], absent["reason"], strict=True))
    not_run = {"status": Status.NOT_CHECKED, "obstacle": Obstacle.NOT_RUN, "flags": ()}
    wanted = [
        {**record, **not_run, "impl": target.subjects[0].impl, "reason": reasons[record["case_id"]]}
        for record in comparison.baseline.rows(Measure.ACCURACY)["record"]
        if record["case_id"] in reasons and not target.dtype_lacked_for(record["case_id"])
    ]
    own = list(target.rows(Measure.ACCURACY)["record"])
    known = {(gap.op, gap.missed) for gap in gaps_in(own, Settings())}
    gaps = [gap for gap in gaps_in(own + wanted, Settings()) if (gap.op, gap.missed) not in known]
    return [f"Target: {line}" for line in gap_lines(gaps)]
