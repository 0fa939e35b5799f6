"""`harness compare`. It needs no torch, unless it is to make runs.

The baseline and the target are the two sides, and a `Side` holds the stored results of one vendor,
GPU or run. A `Review` gives each case a verdict, such as "slower".
"""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec.structs import replace

from reports import comparison_report, text, weighted
from reports.causes import causes_of
from reports.comparison import Change, Comparison
from reports.comparison import compare as compare_sides
from reports.review import Review
from reports.tables import Side

from ..devices.vendors.facts import VENDORS
from ..model.errors import HarnessError
from ..model.faults import Kind
from ..model.record import Evidence, Measure
from ..model.settings import DEFAULT_IMPL, Settings
from ..project.config import dtype_named, load_settings, names_in, op_named
from ..project.implementations import EAGER_ATEN, name_of, resolve
from ..runs.regression import reviews
from ..runs.regression.differences import what_changed
from ..runs.regression.times import is_timed
from ..runs.results import compared
from ..runs.results.sides import (
    configured_impl,
    hides_reference_runs,
    names_a_device,
    other_implementations,
    side_named,
)
from ..runs.results.table import records_in
from ..store.folder import Run, calls_of, find_run, runs_in, writing_to
from .reporting import review_json, show_review
from .streams import print_json
from .terminal import SHOWN_ROWS, progress_bars, say, show_table, warn

# What the user typed for one side: a vendor, GPU or run, and an implementation if any.
Choice = tuple[str, str | None]


def _review(baseline: Side, target: Side) -> Review | None:
    """Return the verdicts that a nightly run would give, or None unless both ran on one device."""
    if baseline.table.empty or target.table.empty:
        return None
    baseline_runs, target_runs = (
        [Run.open(source.folder) for source in side.sources] for side in (baseline, target)
    )
    devices = {(r.vendor, r.header.device, r.header.evidence) for r in baseline_runs + target_runs}
    run = target_runs[-1]
    if len(devices) > 1 or run.header.evidence not in (Evidence.MEASURED, Evidence.EMULATED):
        return None

    def pair_side(side: Side, newest: Run) -> reviews.PairSide:
        """Return a side's newest run, its implementation, and the records of that run's code."""
        table = side.table
        return newest, table["impl"].iloc[0], records_in(table[~table["earlier_version"]])

    series = reviews.pair_series(pair_side(baseline, baseline_runs[-1]), pair_side(target, run))
    return reviews.review_of(series, run, target.table["impl"].iloc[0], baseline.label)


def _add_what_changed(result: Comparison) -> None:
    """Add a column to the latency table that says how each case's kernels differ between sides."""
    baseline, target = (
        {r.case_id: r for r in records_in(side.rows(Measure.LATENCY)) if is_timed(r)}
        for side in (result.baseline, result.target)
    )
    result.latency["what_changed"] = [
        what_changed(baseline.get(case_id), target[case_id]) if case_id in target else ""
        for case_id in result.latency["case_id"]
    ]


def _current_source_hash(name: str, impl: str | None) -> str | None:
    """Return the hash of the current source of `impl`, or None unless `name` is a vendor."""
    return resolve([impl])[0].version().source_hash if impl and name in VENDORS else None


def _program_run(store: Path, baseline: Choice) -> Run | None:
    """Return the baseline's run if its cases were captured from a user's program, or else None.

    A vendor or a GPU stands for its newest run, of the chosen implementation if there is one.
    """
    name, impl = baseline
    runs = [
        run
        for run in runs_in(store, [])
        if name in (run.vendor, run.header.device)
        if not impl or not {impl, name_of(impl)}.isdisjoint(run.header.implementations)
    ]
    if not runs and name in VENDORS:
        return None
    run = runs[-1] if runs else find_run(store, name)
    return run if run and calls_of(store, run) else None


def _impl_of_program(run: Run, settings: Settings, run_missing: bool) -> str:
    """Return the implementation to compare, for a run that checked a user's program.

    To make new runs, the user must have named it too, since a name that comes from a stored run is
    never imported.
    """
    name = next(iter(run.header.implementations), EAGER_ATEN)
    given = [text for text in (*settings.impl, *settings.spec) if name_of(text) == name]
    if run_missing and not given and name != EAGER_ATEN:
        raise HarnessError(f"the program ran with {name}: to replay its calls, give that as --impl")
    return given[0] if given and run_missing else name


def _run_missing(
    settings: Settings, choices: Sequence[Choice], any_profile: bool, captured: Path | None
) -> list[str]:
    """Make the runs that each vendor lacks, and return warnings for those that cannot be made.

    With `any_profile`, a stored run counts whether it was quick, default or long. `captured` is the
    folder of a program's calls, if those are to be the cases.
    """
    from ..runs.stages.missing import make_missing  # it imports torch

    # These runs are made on this machine alone, with none of the user's own shapes or cases.
    plain = replace(settings, against="", ray="", devices="", shape=(), dim="")
    plain = replace(plain, cases=str(captured.parent) if captured else "")

    def make(name: str, impl: str | None, should_explain: Callable[[str, Kind], bool]) -> list[str]:
        if name not in VENDORS or not impl:
            return []
        with progress_bars() as bars:
            for_vendor = replace(plain, vendor=name, impl=(impl,))
            return list(make_missing(for_vendor, any_profile, should_explain, bars))

    # To explain a fault is to find its smallest input, its line and a repro script. That is slow,
    # so it is done only for the faults that the target has and the baseline lacks.
    baseline, target = choices
    warnings = make(*baseline, lambda case_id, kind: False)
    table = side_named(
        Path(settings.store), *baseline, (), [], _current_source_hash(*baseline), (), captured
    ).table
    in_baseline = {(r.case_id, fault.kind) for r in records_in(table) for fault in r.failures}
    return warnings + make(*target, lambda case_id, kind: (case_id, kind) not in in_baseline)


def _version_doubts(result: Comparison, choices: Sequence[Choice]) -> list[str]:
    """Return doubts about the versions compared. A run given by its id or folder raises none."""
    devices = [
        (side, impl)
        for side, (name, impl) in zip((result.baseline, result.target), choices, strict=True)
        if names_a_device(name, side)
    ]
    doubts = [d for side, impl in devices for d in compared.outdated_code_doubts(side, impl)]
    (_, baseline_impl), (_, target_impl) = choices
    if not doubts and len(devices) == 2 and baseline_impl == target_impl:
        return list(compared.different_code_doubts(result.baseline, result.target))
    return doubts


def _store_warnings(result: Comparison, store: Path, choices: Sequence[Choice]) -> list[str]:
    """Return warnings where the user may have meant other results of the store."""
    warnings = []
    if _are_plain_vendors(choices) and (others := other_implementations(store)):
        warnings.append(
            f"These are the results of {DEFAULT_IMPL}. The store also has runs of "
            f"{', '.join(others)}: choose with --impl."
        )
    for side in (result.baseline, result.target):
        # The sides have no case in common, although the runs that ship with the harness might.
        if not result.shared and hides_reference_runs(side):
            warnings.append(
                f"The store has runs for {side.label}, so its reference runs do not stand in; "
                "with an empty --store they do."
            )
    return warnings


def _are_plain_vendors(choices: Sequence[Choice]) -> bool:
    """Return whether each side is only a vendor's name, with no implementation chosen."""
    return all(name in VENDORS and not impl for name, impl in choices)


def compare(
    as_json: bool, sides: Sequence[Choice], run_missing: bool, out: Path | None, **flags: Any
) -> int:
    """Compare a target with a baseline, write the report, and return the exit status."""
    settings = load_settings(**flags)
    store, warnings_from_running = Path(settings.store), []
    captured = None
    # If the baseline checked a user's program, both sides are compared on its captured calls.
    if program_run := _program_run(store, sides[0]):
        captured = calls_of(store, program_run)
        if not all(impl for _, impl in sides):
            default = sides[0][1] or _impl_of_program(program_run, settings, run_missing)
            sides = [(name, impl or default) for name, impl in sides]
    if run_missing:
        if len(settings.impl) > 1 and not all(impl for _, impl in sides):
            raise HarnessError("the settings name several implementations: choose with --impl")
        sides = [(n, impl or (settings.impl[0] if n in VENDORS else None)) for n, impl in sides]
        warnings_from_running = _run_missing(settings, sides, not flags["profile"], captured)
    elif unused_flags := [name for name in ("profile", "spec", "jobs") if flags[name]]:
        raise HarnessError(f"--{unused_flags[0]} is for the runs that --run-missing makes")
    if _are_plain_vendors(sides):
        configured = configured_impl(store, settings.impl)
        sides = [(name, configured) for name, _ in sides]
    ops = list(map(op_named, names_in(flags["op"])))
    dtypes = list(map(dtype_named, names_in(flags["dtype"])))
    warnings: list[str] = []
    baseline, target = (
        side_named(
            store,
            *side,
            ops,
            warnings,
            _current_source_hash(*side) if run_missing else None,
            dtypes,
            captured,
        )
        for side in sides
    )
    warn(warnings)
    baseline_impls, target_impls = set(baseline.table["impl"]), set(target.table["impl"])
    differ = baseline_impls and target_impls and baseline_impls != target_impls
    if differ and not any(impl for _, impl in sides):
        raise HarnessError(
            f"the baseline holds {baseline_impls.pop()} and the target {target_impls.pop()}; "
            "to pair them, give --baseline-impl and --target-impl"
        )
    result, review = compare_sides(baseline, target), _review(baseline, target)
    _add_what_changed(result)
    result.doubts.extend([*_version_doubts(result, sides), *compared.missed_on_target(result)])
    result.warnings.extend([*warnings_from_running, *_store_warnings(result, store, sides)])
    out = (
        out or store / "compare" / text.folder_name(f"{baseline.label}-{target.label}")
    ).resolve()
    with writing_to(out):
        page = comparison_report.write_comparison(result, review, out)

    verdict = comparison_report.verdict(result, review)
    if review:
        review = dataclasses.replace(review, doubts=verdict.doubts)
    if as_json:
        print_json(
            {
                "baseline": _side_json(baseline),
                "target": _side_json(target),
                "shared_cases": result.shared,
                "warnings": result.warnings + warnings,
                "causes": causes_of(result),
                "verdict": str(verdict),
                "reviews": [review_json(review)] if review else [],
                "breaks": _table_json(result.changed(Change.BREAKS)),
                "mended": _table_json(result.changed(Change.FIXED)),
                "errors": _table_json(result.errors),
                "latency": _table_json(result.latency),
                "weighted": _table_json(weighted.by_op(result)),
                "one_sided": _table_json(result.one_sided()),
                "report": str(page),
                "exit_status": verdict.status,
            }
        )
        return verdict.status
    for line in comparison_report.reference_lines(result):
        say(line)
    if review:
        show_review(review_json(review))
    else:
        say(str(verdict), "bold red" if verdict.status else "bold green")
    _show_sections(result)
    say(f"\nreport: {page}", "bold")
    return verdict.status


def _table_json(table: pd.DataFrame) -> list[dict[str, Any]]:
    return json.loads(table.replace(float("inf"), "inf").to_json(orient="records"))


def _side_json(side: Side) -> dict[str, Any]:
    fields = ("run", "device", "evidence", "reference", "profile")
    runs = [{field: getattr(source, field) for field in fields} for source in side.sources]
    return {"label": side.label, "runs": runs}


def _show_sections(result: Comparison) -> None:
    """Print each section of the comparison report, with the first rows of its table."""
    for section in comparison_report.sections(result):
        say(f"\n{section.title}", "bold")
        for line in section.lines:
            say(line)
        if section.table is not None:
            shown = section.table[text.shown_columns(section.table)].head(SHOWN_ROWS)
            text_columns = sum(not pd.api.types.is_numeric_dtype(kind) for kind in shown.dtypes)
            show_table(list(map(text.title_of, shown.columns)), text.cells(shown), text_columns)
            if (more := len(section.table) - len(shown)) > 0:
                say(f"and {more} more, on the page")
