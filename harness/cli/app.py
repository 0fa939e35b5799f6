"""Commands and their flags."""

import atexit
import contextlib
import gc
import inspect
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..isolation.processes import adopt_orphans, kill_descendants
from ..model.errors import HarnessError
from .flags import FLAGS, OF_CHECK_ALONE, option_name
from .loading import imported
from .streams import only_json_on_stdout, print_json, tolerant_stream

app = typer.Typer(
    help="Is a Triton kernel right, how fast is it, and did either change?\n\n"
    "Exit status: 0 all well, 1 a fault or a regression, 2 the command could not do its job.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(setting: str) -> Any:
    flag = FLAGS[setting]
    kind = {list: list[str] | None, bool: bool}.get(flag.kind) or flag.kind | None
    return Annotated[kind, Option(option_name(setting), help=flag.text, metavar=flag.metavar)]


Many = list[str] | None
Out = Annotated[Path | None, Option(help="Where to write.  [default: inside the store]")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]


def _hand_over(command: str, /, as_json: bool, **flags: Any) -> None:
    """Run `module.function` of this package, and exit with the status that it returns."""
    with only_json_on_stdout() if as_json else contextlib.nullcontext():
        raise typer.Exit(_status_of(command, as_json, flags))


def _status_of(command: str, as_json: bool, flags: dict[str, Any]) -> int:
    module, function = command.split(".")
    try:
        if os.path.isfile(flags.get("cases") or "") and module != "nightly":
            from ..runs.workloads.files import screen

            screen(Path(flags["cases"]))  # before the seconds that torch takes to import
        if module in ("jobs", "nightly") and "emulate" in flags and not flags["ray"]:
            _start_workers(flags["vendor"], flags["emulate"])
        return getattr(imported(module), function)(as_json, **flags)
    except (HarnessError, OSError, KeyboardInterrupt) as error:
        message = (
            _cause(error) or "interrupted; what was recorded is kept; `harness resume` goes on"
        )
        print(f"harness: {message}", file=sys.stderr)
        if as_json:
            print_json({"error": message, **getattr(error, "so_far", {}), "exit_status": 2})
        return 2


def _start_workers(vendor: str | None, emulate: bool) -> None:
    """Before torch can say whether there is a card. A wrong guess costs an idle process."""
    from ..devices.vendors.facts import VENDORS
    from ..workers.worker import start_early

    has_gpu = any(os.path.exists(path) for each in VENDORS.values() for path in each.device_files)
    start_early(emulate or vendor == "cpu" or not has_gpu)


def _cause(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.strerror}: {str(error.filename)[:200]}"
    return str(error)


def _takes(*settings: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these flags, which it receives as `**flags`."""

    def with_flags(command: Callable[..., None]) -> Callable[..., None]:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        shared = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=False if FLAGS[name].kind is bool else None,
                annotation=_option(name),
            )
            for name in settings
        ]
        command.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
        return command

    return with_flags


def _add_job(name: str, summary: str) -> None:
    @app.command(name, help=summary)
    @_takes(
        *(
            setting
            for setting in FLAGS
            if setting not in ("require_history", *(() if name == "check" else OF_CHECK_ALONE))
        )
    )
    def job(as_json: Json = False, **flags: Any) -> None:
        _hand_over(f"jobs.{name}", as_json, **flags)


_add_job("run", "Check, time and report, in one go.")
_add_job("check", "Judge accuracy, memory safety and aten's contract.")
_add_job("bench", "Time each implementation beside aten.")


@app.command()
@_takes(*(setting for setting in FLAGS if setting not in ("against", *OF_CHECK_ALONE)))
def nightly(
    bisect: Annotated[
        bool, Option("--bisect", help="Then find the commit behind each regression.")
    ] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Run the long profile, and judge it against earlier nights."""
    _hand_over("nightly.nightly", as_json, bisect=bisect, **flags)


@app.command()
@_takes("op", "dtype", "store", "jobs")
def bisect(
    impl: Annotated[str | None, Option(help="Only this implementation.")] = None,
    vendor: Annotated[str | None, Option(help="Only this vendor.  [default: all]")] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Find the commit behind each of last night's faults and slowdowns."""
    _hand_over("bisect.bisect", as_json, impl=impl, vendor=vendor, **flags)


@app.command()
@_takes("impl", "op", "spec", "vendor", "emulate")
def ops(as_json: Json = False, **flags: Any) -> None:
    """List the ops that can be judged, with what was inferred of each --spec."""
    _hand_over("ops.ops", as_json, **flags)


@app.command()
@_takes("store", "jobs")
def resume(
    run: Annotated[
        str | None, Argument(help="A run id or folder.  [default: the newest unfinished run]")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Go on with a run that was cut short."""
    _hand_over("jobs.resume", as_json, run=run, **flags)


@app.command()
@_takes("op", "dtype", "store")
def accept(
    reason: Annotated[str, Option(help="Why; it is stored with the run.")] = "",
    impl: Annotated[str | None, Option(help="Only this implementation, by its name.")] = None,
    vendor: Annotated[str | None, Option(help="Only this vendor.  [default: all]")] = None,
    case: Annotated[Many, Option(help="Only the case of this id; repeatable.")] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Make last night's slower times, grown errors and missing cases the baseline."""
    _hand_over(
        "reporting.accept", as_json, reason=reason, impl=impl, vendor=vendor, case=case, **flags
    )


@app.command("known-failures")
@_takes("store")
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
    _hand_over("known_failures.write", as_json, run=run, out=out, **flags)


@app.command(context_settings={"allow_interspersed_args": False})
def trace(
    command: Annotated[list[str], Argument(help="The program to run, after `--`.")],
    out: Annotated[Path, Option(help="The cases file to write.")] = Path("cases.csv"),
    steps: Annotated[int, Option(min=1, help="The program's steps; counts are for one.")] = 1,
    op: Annotated[
        Many, Option(help="Ops of the catalogue, as in 'aten::*'.  [default: the seven]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Record the calls that an unchanged program makes, as a cases file."""
    _hand_over("trace.trace", **locals())


@app.command()
def bundle(
    python: Annotated[str, Option(help="The other machine's Python, as in 3.11.")],
    platform: Annotated[str, Option(help="x86_64, aarch64, or a manylinux tag.")],
    out: Annotated[Path, Option(help="The folder to fill.")] = Path("wheels"),
    as_json: Json = False,
) -> None:
    """Gather wheels for a machine with no network: all but torch and Triton."""
    _hand_over("bundle.bundle", **locals())


@app.command()
@_takes("store")
def report(
    out: Out = None,
    gate: Annotated[
        bool, Option("--gate", help="Exit with the status of the gravest verdict.")
    ] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Write CSV, plots and a page for each vendor in the store."""
    _hand_over("reporting.report", as_json, out=out, gate=gate, **flags)


@app.command()
@_takes("op", "dtype", "store", "profile", "spec", "jobs")
def compare(
    baseline: Annotated[str, Option(help="A vendor, a card's name, a run id or a run folder.")],
    target: Annotated[str, Option(help="Likewise.")],
    impl: Annotated[
        str | None, Option(help="The implementation on both sides.  [default: ops]")
    ] = None,
    baseline_impl: Annotated[str | None, Option(help="The baseline's, if it differs.")] = None,
    target_impl: Annotated[str | None, Option(help="The target's, if it differs.")] = None,
    run_missing: Annotated[
        bool, Option("--run-missing", help="First make the runs that a vendor lacks.")
    ] = False,
    out: Out = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Line up two vendors or two runs, case by case."""
    sides = ((baseline, baseline_impl or impl), (target, target_impl or impl))
    _hand_over("compare.compare", as_json, sides=sides, run_missing=run_missing, out=out, **flags)


@app.command("compile")
@_takes("impl", "op", "dtype", "spec", "store", "cases", "shape", "dim", "profile", "seed", "jobs")
def compile_(
    vendor: Annotated[str, Option(help="cuda, rocm or ascend; for metax, only its limits.")],
    arch: Annotated[
        Many, Option(help="Only this architecture.  [default: all the vendor's]")
    ] = None,
    setup: Annotated[
        bool, Option("--setup", help="Install the vendor's compiler, and stop.")
    ] = False,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Put an implementation's kernels through a vendor's compiler, with no card."""
    _hand_over("jobs.compile_", as_json, vendor=vendor, arch=arch, setup=setup, **flags)


@app.command()
@_takes("op", "dtype", "vendor", "cases", "shape", "dim", "jobs")
def tune(as_json: Json = False, **flags: Any) -> None:
    """Try launch plans for ops on this card, and save the best where ops finds them."""
    _hand_over("tune.tune", as_json, **flags)


@app.command("import")
@_takes("store")
def import_(
    file: Annotated[Path, Argument(help="A FlagGems result file or log.")],
    vendor: Annotated[str | None, Option(help="Needed if the file names none.")] = None,
    impl: Annotated[str, Option(help="The name to store the results under.")] = "flag_gems",
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Bring another tool's results into the store."""
    _hand_over("reporting.import_", as_json, file=file, vendor=vendor, impl=impl, **flags)


@app.command()
@_takes("vendor", "store")
def doctor(
    out: Annotated[
        Path | None, Option(help="The file to write.  [default: doctor.json in the store]")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Say what this machine can do, and how to fix what it cannot."""
    _hand_over("doctor.doctor", as_json, out=out, **flags)


def main() -> None:
    gc.set_threshold(200_000)  # most of a short command is imports, which make no garbage
    atexit.register(gc.freeze)  # or the exit spends half a second collecting torch
    sys.stdout, sys.stderr = (
        tolerant_stream(s.fileno(), s.encoding) for s in (sys.stdout, sys.stderr)
    )
    if sys.argv[1:2] != ["trace"]:  # what a traced program leaves running is its own affair
        adopt_orphans()
        atexit.register(kill_descendants)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(
        _with_usage_errors_as_json(sys.argv[1:])
        if "--json" in sys.argv
        else app(prog_name="harness")
    )


def _with_usage_errors_as_json(arguments: list[str]) -> int:
    try:
        return app(arguments, prog_name="harness", standalone_mode=False) or 0
    except Exception as error:
        if not hasattr(error, "format_message"):  # typer has its own copy of click's exceptions
            raise
        print(f"harness: {error.format_message()}", file=sys.stderr)
        print_json({"error": error.format_message(), "exit_status": 2})
        return 2
