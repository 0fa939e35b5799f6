"""`harness check -- COMMAND`: run a user's program, and judge the calls that it makes.

A signature is here an op with the shapes, strides, dtypes and options of one call.
"""

import sys
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from reports.groups import abbreviated_list
from reports.verdict import counted

from ..model.case import ATEN, Case
from ..model.errors import HarnessError
from ..model.program import Program
from ..project.config import load_settings
from ..runs.stages.commands import Interrupted
from ..runs.stages.program import check_program
from . import findings
from .flags import option_name
from .jobs import note_findings_so_far
from .streams import print_json
from .summary import JobSummary
from .terminal import progress_bars, say, show_table

# These choose cases or devices, which here are the program's. The value is each one's default.
_NOT_FOR_A_PROGRAM = {
    **dict.fromkeys(("cases", "dim", "against", "ray", "devices"), ""),
    **{"shape": (), "failed": False, "emulate": False},
}
_MOST_REASONS = 6  # that are printed for calls that were not judged
_MOST_DETAILED = 12  # findings that are printed in full


def check(as_json: bool, command: list[str], disk: float | None, **flags: Any) -> int:
    """Run a program, judge the calls captured from it, and return the exit status."""
    if given := [name for name in _NOT_FOR_A_PROGRAM if flags[name]]:
        raise HarnessError(
            f"{option_name(given[0])} does not go with a program. Check the program first, and "
            "then replay its calls with --cases RUN"
        )
    settings = replace(load_settings(disk=disk, **flags), **_NOT_FOR_A_PROGRAM)
    if not 0 < settings.disk < 1e6:
        raise HarnessError(f"--disk takes gigabytes above 0, not {settings.disk:g}")
    stdout = sys.stderr if as_json else None
    try:
        job, verdict = check_program(
            settings, command, bool(flags["impl"]), stdout, progress_bars()
        )
    except Interrupted as interrupted:
        note_findings_so_far(interrupted)
        interrupted.args = ("interrupted; the findings so far are kept",)
        raise
    except KeyboardInterrupt:  # the usual message advises `harness resume`, which takes no program
        raise KeyboardInterrupt("interrupted before any call was judged") from None
    summary = JobSummary(job, verdict)
    program = summary.run.header.program
    assert program
    if settings.annotate:
        for finding in summary.findings:
            print(findings.annotation(finding))
    if as_json:
        print_json({**summary.to_json(), "program_status": program.status})
    else:
        _show(summary, program)
    return summary.exit_status


def _share(part: int, whole: int) -> str:
    """Return a percentage, rounded down so that it is 100% only if `part` is the whole."""
    return f"{100 * part // max(whole, 1)}%"


def _coverage_lines(program: Program) -> Iterator[str]:
    """Yield the lines that say which of the program's calls were judged, and why not the rest."""
    # A call that is too large is judged in part, on a slice of its tensors.
    in_part = f", {program.judged_in_part:,} of them in part" if program.judged_in_part else ""
    yield (
        f"judged: {program.judged_calls:,} of {counted(program.calls, 'call')} "
        f"({_share(program.judged_calls, program.calls)}){in_part}, within a budget of "
        f"{program.budget_s:g} s and {program.disk_bytes / 1e9:.3g} GB; "
        f"capturing took {program.capture_s:.0f} s"
    )
    yield (
        f"signatures: {program.judged_signatures:,} of {program.signatures:,} have a judged call; "
        f"they make {_share(program.covered_calls, program.calls)} of the calls"
    )
    reasons = sorted(program.not_judged.items(), key=lambda item: -sum(item[1].values()))
    for reason, by_op in reasons[:_MOST_REASONS]:
        calls = counted(sum(by_op.values()), "call")
        yield f"not judged: {calls} of {abbreviated_list(list(by_op), 4)}: {reason}"
    if program.launches:
        yield (
            f"Triton launches with no reference: of {program.launches:,}, "
            f"{program.watched_launches:,} were watched for NaN and {program.guarded_launches:,} "
            "for stray writes"
        )
    yield (
        f"captured tensors: {program.tensor_bytes / 1e6:,.1f} MB in {program.tensors}; they hold "
        "the program's data and weights"
    )


def _show(summary: JobSummary, program: Program) -> None:
    """Print the findings, coverage and verdict of a program's check."""
    header = summary.run.header
    found = [finding for finding in summary.findings if finding.gates]
    say(f"{header.vendor}, {header.evidence}: {header.device}", "bold")
    for finding in found[:_MOST_DETAILED]:  # one at a time, which keeps the program's order
        # A Triton launch that has no reference is no aten op, and has no stored call.
        is_launch = not (finding.op.startswith(ATEN) or Case.from_json(finding.case).arg("call"))
        findings.show([replace(finding, impl="the program") if is_launch else finding])
    if later := [f"{finding.op} ({finding.kind})" for finding in found[_MOST_DETAILED:]]:
        say(f"\nlater findings, which `harness report` shows: {', '.join(later)}", "bold red")
    findings.show([finding for finding in summary.findings if not finding.gates])
    if program.switch_off:  # the library's faulty ops, and the Python that disables them
        say(f"\nswitch off: {program.switch_off_code or ', '.join(program.switch_off)}", "bold")
    if program.least_margin and not found:  # the calls that passed nearest to their bounds
        say()
        show_table(
            ["least margin", "module", "when", "error/bound"],
            [
                [m.op, m.module, f"{m.phase}, step {m.step}", f"{m.error_ratio:.2f}"]
                for m in program.least_margin
            ],
            text_columns=3,
        )
    say()
    for line in _coverage_lines(program):
        say(line)
    for note in header.notes:
        say(note, "yellow")
    for doubt in summary.doubts:
        say(f"{doubt}.", "bold red")
    say(f"run: {summary.run.folder}")
    if found:
        first = found[0]
        place = f" in {first.module}" if first.module else ""
        line = f"{counted(len(found), 'fault')}. The first wrong call is {first.op}{place}."
    elif summary.exit_status:
        line = "Inconclusive."
    elif summary.findings:
        line = "No faults that fail the check."
    else:
        line = "No faults. Every call that was judged is within its bound."
    say(line, "bold red" if summary.exit_status else "bold green")
