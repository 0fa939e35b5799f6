"""What keeps a comparison from being a pass, beyond what each side lacks by itself.

A *side* is the results of one vendor, device or run; the *target* side is compared with the
*baseline* side. A *doubt* is a sentence that says why the comparison is inconclusive.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from reports.comparison import Comparison
from reports.groups import abbreviated_list
from reports.tables import Side

from ...model.errors import HarnessError
from ...model.faults import Obstacle, Status
from ...model.record import Evidence, Measure
from ...model.settings import DEFAULT_IMPL, Settings
from ...project.implementations import Implementation, resolve
from ...store.folder import Run
from .coverage import gaps_in
from .table import records_in
from .verdict import gap_lines


def _current_hash(side: Side, given: str | None) -> str | None:
    """Return the hash of the side's implementation as it is now, if it is on this machine.

    `given` is the `--impl` that the user typed for this side, if any.
    """
    impl, header = side.implementations[0].impl, Run.open(side.sources[-1].folder).header
    with contextlib.suppress(HarnessError):  # the code is on another machine
        if impl == DEFAULT_IMPL:  # it is installed with the harness, wherever the run had it
            return resolve([impl])[0].code_hash()
        if given is not None and given != impl:
            return resolve([given])[0].code_hash()
    path = header.implementations[impl].path or ""
    module = impl if impl.partition(".")[0] == Path(path).stem else ""
    recorded = Implementation(impl, path, module, header.cwd or "")
    return recorded.code_hash() if path and Path(path).exists() else None


def outdated_code_doubts(side: Side, given: str | None) -> Iterator[str]:
    """Yield a doubt if a side's verdicts are not of the implementation's current source.

    `given` is the `--impl` that the user typed for this side, if any. Old timings count only if the
    side has no accuracy results.
    """
    table = side.table
    rows = table[(table["evidence"] != Evidence.IMPORTED) & (table["source_hash"] != "")]
    if not (verdicts := rows[rows["measure"] == Measure.ACCURACY]).empty:
        rows = verdicts
    if rows.empty:
        return
    # `earlier_version` marks the results of older code than the side's newest run had.
    is_outdated = rows["earlier_version"]
    if current := _current_hash(side, given):
        is_outdated = is_outdated | (rows["source_hash"] != current)
    if not (outdated := rows[is_outdated]).empty:
        sources = [source for source in side.sources if source.run in set(outdated["run"])]
        kind = "reference run" if all(source.reference for source in sources) else "run"
        yield (
            f"The {kind} of {side.label} is of another version of {side.implementations[0].impl} "
            f"than today's, for {abbreviated_list(list(outdated['op'].unique()))}. "
            "Add --run-missing to run today's"
        )


def different_code_doubts(baseline: Side, target: Side) -> Iterator[str]:
    """Yield a doubt if two vendors ran different versions of one implementation."""
    baseline_hashes, target_hashes = (
        set(side.rows(Measure.ACCURACY)["source_hash"]) - {""} for side in (baseline, target)
    )
    if baseline_hashes and target_hashes and baseline_hashes.isdisjoint(target_hashes):
        yield (
            f"{baseline.label} and {target.label} ran different versions of the code. If that is "
            "meant, give the two run ids"
        )


def missed_on_target(comparison: Comparison) -> list[str]:
    """Return a doubt for each op with groups of cases that only the baseline ran.

    A group is a class of cases that a pass must cover, such as "float16" or "strided inputs".
    Cases in a dtype that the target's device lacks are not needed.
    """
    # `left` has the cases that pass on the baseline and were not judged on the target. Those that
    # are "absent" have no record there at all.
    target, left = comparison.target, comparison.unjudged_on_target
    absent = left[left["target_status"] == "absent"]
    reasons = dict(zip(absent["case_id"], absent["reason"], strict=True))
    not_run = [
        record.replace(
            impl=target.implementations[0].impl,
            status=Status.NOT_CHECKED,
            obstacle=Obstacle.NOT_RUN,
            reason=reasons[record.case_id],
            flags=(),
        )
        for record in records_in(comparison.baseline.rows(Measure.ACCURACY))
        if record.case_id in reasons and not target.missing_dtype_for(record.case_id)
    ]
    records = records_in(target.rows(Measure.ACCURACY))
    # The gaps that the target has by itself are already among its own doubts.
    reported = {(gap.op, gap.missed) for gap in gaps_in(records, Settings())}
    gaps = [g for g in gaps_in(records + not_run, Settings()) if (g.op, g.missed) not in reported]
    return [f"Target: {line}" for line in gap_lines(gaps)]
