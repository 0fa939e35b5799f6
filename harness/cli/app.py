"""The `harness` command: its subcommands and their flags. `dispatch` runs each one."""

import atexit
import gc
import inspect
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..isolation.processes import adopt_orphans, kill_descendants
from ..model.settings import DEFAULT_IMPL
from .dispatch import dispatch, report_error
from .flags import CHECK_ONLY, FLAGS, option_name
from .streams import tolerant_stream

app = typer.Typer(
    help="Is a Triton kernel correct, how fast is it, and did either change?\n\n"
    "Exit status: 0 all well, 1 a fault or a regression, 2 the command could not do its job.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(setting: str) -> Any:
    """Return the annotation by which typer knows a setting's flag."""
    flag = FLAGS[setting]
    value_type: Any = list[str] if flag.kind is list else flag.kind
    if value_type is not bool:
        value_type = value_type | None
    return Annotated[value_type, Option(option_name(setting), help=flag.text, metavar=flag.metavar)]


Repeated = list[str] | None
Out = Annotated[Path | None, Option(help="Where to write.  [default: inside the store]")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]


def _flags_except(*excluded: str) -> list[str]:
    return [setting for setting in FLAGS if setting not in excluded]


def _with_flags(*settings: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that gives a command these settings' flags, in place of its `**flags`."""

    def with_flags(command: Callable[..., None]) -> Callable[..., None]:
        """Replace the command's last parameter with the shared flags, in its signature."""
        signature = inspect.signature(command)
        *declared, _ = signature.parameters.values()
        shared = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=False if FLAGS[name].kind is bool else None,
                annotation=_option(name),
            )
            for name in settings
        ]
        command.__signature__ = signature.replace(parameters=[*declared, *shared])  # type: ignore[attr-defined]
        return command

    return with_flags


def _add_job_command(name: str, summary: str, excluded: tuple[str, ...] = ()) -> None:
    """Add the command `name` of `jobs.py`, with the shared flags apart from `excluded`."""

    @app.command(name, help=summary)
    @_with_flags(*_flags_except("require_history", *excluded))
    def job(as_json: Json = False, **flags: Any) -> None:
        dispatch(f"jobs.{name}", as_json, **flags)


_add_job_command("run", "Check, time and report, in one go.", CHECK_ONLY)


@app.command()
@_with_flags(*_flags_except("require_history"))
def check(
    command: Annotated[
        Repeated, Argument(help="A program, after `--`, whose own calls are to be judged.")
    ] = None,
    disk: Annotated[
        float | None, Option(help="Gigabytes that a program's tensors may take.  [default: 2]")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Check accuracy, memory safety and the reference's contract."""
    if command:
        dispatch("program.check", as_json, command=command, disk=disk, **flags)  # this exits
    if disk is not None:
        raise typer.Exit(report_error("--disk needs a program, after `--`", as_json))
    dispatch("jobs.check", as_json, **flags)


_add_job_command("bench", "Time each implementation beside the reference.", CHECK_ONLY)


@app.command()
@_with_flags(*_flags_except("against", *CHECK_ONLY))
def nightly(
    bisect: Annotated[
        bool, Option("--bisect", help="Then find the commit behind each regression.")
    ] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Run the long profile, and judge it against earlier nights."""
    dispatch("nightly.nightly", as_json, bisect=bisect, **flags)


@app.command()
@_with_flags("op", "dtype", "store", "jobs")
def bisect(
    impl: Annotated[str | None, Option(help="Only this implementation.")] = None,
    vendor: Annotated[str | None, Option(help="Only this vendor.  [default: all]")] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Find the commit behind each of last night's faults, slowdowns and growths in memory."""
    dispatch("bisect.bisect", as_json, impl=impl, vendor=vendor, **flags)


@app.command()
@_with_flags("vendor", "emulate", "store", "devices", "ray", "jobs", "timeout")
def grade(
    problem: Annotated[
        Path,
        Argument(
            help="A SOL-ExecBench, flashinfer-bench, GPU MODE or KernelBench problem, "
            "or a folder of them."
        ),
    ],
    solutions: Annotated[
        list[Path] | None, Argument(help="Python files, solutions in JSON, or folders of them.")
    ] = None,
    references: Annotated[
        bool, Option("--references", help="Also grade each reference as a solution.")
    ] = False,
    min_share: Annotated[
        float | None,
        Option(help="The share of the work, from 0 to 1, that a solution's own kernels must do."),
    ] = None,
    allow: Annotated[
        Repeated, Option(help="A lower precision to allow: tf32 or half_accumulator; repeatable.")
    ] = None,
    memory: Annotated[float, Option(help="Gigabytes of host memory for one solution.")] = 16.0,
    untimed: Annotated[bool, Option("--untimed", help="Give verdicts, but no speedups.")] = False,
    again: Annotated[bool, Option("--again", help="Grade anew what the store has graded.")] = False,
    out: Out = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Say whether each generated solution is correct, wrong or a cheat, and how fast it is."""
    given = {name: value for name, value in locals().items() if name != "flags"}
    dispatch("grade.grade", **given, **flags)


@app.command()
@_with_flags("impl", "op", "spec", "vendor", "emulate")
def ops(as_json: Json = False, **flags: Any) -> None:
    """List the ops that can be judged, with what was inferred of each --spec."""
    dispatch("ops.ops", as_json, **flags)


@app.command()
@_with_flags("store", "jobs")
def resume(
    run: Annotated[
        str | None, Argument(help="A run id or folder.  [default: the newest unfinished run]")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Continue a run that was interrupted."""
    dispatch("jobs.resume", as_json, run=run, **flags)


@app.command()
@_with_flags("op", "dtype", "store")
def accept(
    reason: Annotated[str, Option(help="Why; it is stored with the run.")] = "",
    impl: Annotated[str | None, Option(help="Only this implementation, by its name.")] = None,
    vendor: Annotated[str | None, Option(help="Only this vendor.  [default: all]")] = None,
    case: Annotated[Repeated, Option(help="Only the case of this id; repeatable.")] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Make last night's slower times, grown errors and memory, and missing cases the baseline."""
    dispatch(
        "reporting.accept", as_json, reason=reason, impl=impl, vendor=vendor, case=case, **flags
    )


@app.command("known-failures")
@_with_flags("store")
def known_failures(
    run: Annotated[
        str | None, Argument(help="A run id or folder.  [default: the last check]")
    ] = None,
    out: Annotated[Path, Option(help="The file to write, or bring up to date.")] = Path(
        "known-failures.yaml"
    ),
    as_json: Json = False,
    **flags: Any,
) -> None:
    """List a run's faults as known failures, so that only new ones gate."""
    dispatch("known_failures.write", as_json, run=run, out=out, **flags)


@app.command(context_settings={"allow_interspersed_args": False})
def trace(
    command: Annotated[list[str], Argument(help="The program to run, after `--`.")],
    out: Annotated[Path, Option(help="The cases file to write.")] = Path("cases.csv"),
    steps: Annotated[int, Option(min=1, help="The program's steps; counts are for one.")] = 1,
    op: Annotated[
        Repeated, Option(help="aten ops to record, as in 'aten::*'.  [default: the built-in ops]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Record the calls that an unchanged program makes, as a cases file."""
    dispatch("trace.trace", **locals())


@app.command()
def bundle(
    python: Annotated[str, Option(help="The other machine's Python, as in 3.11.")],
    platform: Annotated[str, Option(help="x86_64, aarch64, or a manylinux tag.")],
    out: Annotated[Path, Option(help="The folder to fill.")] = Path("wheels"),
    as_json: Json = False,
) -> None:
    """Gather wheels for a machine with no network: all but torch and Triton."""
    dispatch("bundle.bundle", **locals())


@app.command()
@_with_flags("store")
def report(
    out: Out = None,
    gate: Annotated[
        bool, Option("--gate", help="Exit with the status of the worst verdict.")
    ] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Write CSV, plots and a page for each vendor in the store."""
    dispatch("reporting.report", as_json, out=out, gate=gate, **flags)


@app.command()
@_with_flags("op", "dtype", "store", "profile", "spec", "jobs")
def compare(
    baseline: Annotated[
        str, Option(help="A vendor (cuda), a GPU's name, a run id or a run folder.")
    ],
    target: Annotated[str, Option(help="What to compare with the baseline, named the same way.")],
    impl: Annotated[
        str | None, Option(help=f"The implementation on both sides.  [default: {DEFAULT_IMPL}]")
    ] = None,
    baseline_impl: Annotated[str | None, Option(help="The baseline's implementation.")] = None,
    target_impl: Annotated[str | None, Option(help="The target's implementation.")] = None,
    run_missing: Annotated[
        bool, Option("--run-missing", help="First make the runs that a vendor lacks.")
    ] = False,
    out: Out = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Compare two vendors or two runs, case by case."""
    sides = ((baseline, baseline_impl or impl), (target, target_impl or impl))
    dispatch("compare.compare", as_json, sides=sides, run_missing=run_missing, out=out, **flags)


@app.command("compile")
@_with_flags(
    "impl", "op", "dtype", "spec", "store", "cases", "shape", "dim", "profile", "seed", "jobs"
)
def compile_(
    vendor: Annotated[str, Option(help="cuda, rocm or ascend; for metax, only its limits.")],
    arch: Annotated[
        Repeated, Option(help="Only this architecture.  [default: all the vendor's]")
    ] = None,
    setup: Annotated[
        bool, Option("--setup", help="Install the vendor's compiler, and stop.")
    ] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Compile an implementation's kernels with a vendor's compiler. No GPU is needed."""
    dispatch("jobs.compile_", as_json, vendor=vendor, arch=arch, setup=setup, **flags)


@app.command()
@_with_flags("op", "dtype", "vendor", "cases", "shape", "dim", "jobs", "store")
def tune(
    seconds: Annotated[
        float | None, Option(min=0, help="Stop after about this long. The next run goes on.")
    ] = None,
    candidates: Annotated[
        int | None, Option(min=2, help="Try at most this many tiles for each kind of shape.")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Try launch plans for the built-in kernels on this GPU, and save the fastest."""
    dispatch("tune.tune", as_json, seconds=seconds, candidates=candidates, **flags)


@app.command("import")
@_with_flags("store")
def import_(
    file: Annotated[Path, Argument(help="A FlagGems result file or log.")],
    vendor: Annotated[str | None, Option(help="Needed if the file names none.")] = None,
    impl: Annotated[str, Option(help="The name to store the results under.")] = "flag_gems",
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Import FlagGems' results into the store."""
    dispatch("reporting.import_", as_json, file=file, vendor=vendor, impl=impl, **flags)


@app.command()
@_with_flags("vendor", "store")
def doctor(
    out: Annotated[
        Path | None, Option(help="The file to write.  [default: doctor.json in the store]")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Say what this machine can do, and how to fix what it cannot."""
    dispatch("doctor.doctor", as_json, out=out, **flags)


def main() -> None:
    """Set up the process's streams, signals and cleanup, then run the command line and exit."""
    gc.set_threshold(200_000)  # most of a short command is imports, which make no garbage
    atexit.register(gc.freeze)  # or the exit spends half a second collecting torch
    sys.stdout = tolerant_stream(sys.stdout.fileno(), sys.stdout.encoding)
    sys.stderr = tolerant_stream(sys.stderr.fileno(), sys.stderr.encoding)
    harness_args = sys.argv[: sys.argv.index("--")] if "--" in sys.argv else sys.argv
    # A user's program may mean to leave processes running, so those are not killed.
    if sys.argv[1:2] != ["trace"] and harness_args == sys.argv:
        adopt_orphans()
        atexit.register(kill_descendants)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.argv[len(harness_args) :] == ["--"]:  # as from an empty variable, which must not pass
        sys.exit(report_error("no command follows `--`", as_json="--json" in harness_args))
    if "--json" in harness_args:
        sys.exit(_run_with_usage_errors_as_json(sys.argv[1:]))
    sys.exit(app(prog_name="harness"))


def _run_with_usage_errors_as_json(arguments: list[str]) -> int:
    """Run the command line, print a usage error as JSON, and return the exit status."""
    try:
        return app(arguments, prog_name="harness", standalone_mode=False) or 0
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer has its own copy of click's exceptions
            raise
        return report_error(error.format_message(), as_json=True)
