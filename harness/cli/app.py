"""Commands and their flags."""

import gc
import importlib
import inspect
import io
import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from ..errors import HarnessError

app = typer.Typer(
    help="Is a Triton kernel right, how fast is it, and did either change?\n\n"
    "Exit status: 0 all well, 1 a fault or a regression, 2 the command could not do its job.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Many = list[str] | None
Impl = Annotated[
    Many, Option(help="A .py file, folder, module or torch.compile; repeatable.  [default: ops]")
]
Op = Annotated[Many, Option(help="Only this op; repeatable.  [default: all]")]
Dtype = Annotated[Many, Option(help="Only this dtype; repeatable.  [default: all]")]
Spec = Annotated[Many, Option(help="A .py file that defines ops of your own; repeatable.")]
FailOn = Annotated[
    Many, Option(help="Classes that fail the run: value, memory, crash, contract.  [default: all]")
]
Vendor = Annotated[
    str | None, Option(help="cuda, rocm, ascend, metax or cpu.  [default: detected]")
]
Emulate = Annotated[bool, Option("--emulate", help="Use the interpreter under --vendor's limits.")]
Store = Annotated[str | None, Option(help="The folder of stored runs.  [default: results]")]
Cases = Annotated[str | None, Option(help="A CSV or YAML file of cases, or a run to replay.")]
Shape = Annotated[Many, Option(help="Only this shape, as in 4096x50257; repeatable.")]
Dim = Annotated[str | None, Option(help="The dim of --shape.  [default: -1]")]
Against = Annotated[
    str | None, Option(help="A base version: fail only on what --impl made wrong or slower.")
]
RequireHistory = Annotated[
    bool, Option("--require-history", help="Refuse to run if there is no earlier night.")
]
Devices = Annotated[str | None, Option(help="The cards to share the run: all, or as in 0,1.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Spread the run over this Ray cluster.")]
Profile = Annotated[
    str | None, Option(help="quick, default or long.  [default: default; for nightly, long]")
]
Seed = Annotated[int | None, Option(help="Seeds the generated cases.  [default: 0]")]
Jobs = Annotated[int | None, Option(help="Worker processes.  [default: one a core, at most 16]")]
Timeout = Annotated[float | None, Option(help="Seconds until a call is a hang.  [default: 30]")]
Out = Annotated[Path | None, Option(help="Where to write.  [default: inside the store]")]
Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]


def _hand_over(command: str, /, as_json: bool, **flags: Any) -> None:
    """Run `module.function` of this package, and exit with the status that it returns."""
    module, function = command.split(".")
    try:
        status = getattr(importlib.import_module(f".{module}", __package__), function)(
            as_json, **flags
        )
    except (HarnessError, KeyboardInterrupt) as error:
        message = str(error) or "interrupted; what was recorded is kept; `harness resume` goes on"
        print(f"harness: {message}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": message, "exit_status": 2}))
        status = 2
    raise typer.Exit(status)


def _add_job(name: str, summary: str, *without: str) -> None:
    def job(
        impl: Impl = None,
        op: Op = None,
        dtype: Dtype = None,
        spec: Spec = None,
        vendor: Vendor = None,
        emulate: Emulate = False,
        store: Store = None,
        cases: Cases = None,
        shape: Shape = None,
        dim: Dim = None,
        against: Against = None,
        require_history: RequireHistory = False,
        profile: Profile = None,
        seed: Seed = None,
        fail_on: FailOn = None,
        devices: Devices = None,
        ray: Ray = None,
        jobs: Jobs = None,
        timeout: Timeout = None,
        as_json: Json = False,
    ) -> None:
        _hand_over(f"jobs.{name}", **{k: v for k, v in locals().items() if k != "name"})

    signature = inspect.signature(job)
    kept = [each for each in signature.parameters.values() if each.name not in without]
    job.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    app.command(name, help=summary)(job)


_add_job("run", "Check, time and report, in one go.", "require_history")
_add_job("check", "Judge accuracy, memory safety and aten's contract.", "require_history")
_add_job("bench", "Time each implementation beside aten.", "require_history")
_add_job("nightly", "Run the long profile, and judge it against earlier nights.", "against")


@app.command()
def resume(
    run: Annotated[
        str | None, Argument(help="A run id or folder.  [default: the newest unfinished run]")
    ] = None,
    store: Store = None,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Go on with a run that was cut short."""
    _hand_over("jobs.resume", **locals())


@app.command()
def accept(
    reason: Annotated[str, Option(help="Why; it is stored with the run.")] = "",
    impl: Annotated[str | None, Option(help="Only this implementation, by its name.")] = None,
    vendor: Annotated[str | None, Option(help="Only this vendor.  [default: all]")] = None,
    op: Op = None,
    dtype: Dtype = None,
    case: Annotated[Many, Option(help="Only the case of this id; repeatable.")] = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Make last night's slower times and grown errors the baseline."""
    _hand_over("reporting.accept", **locals())


@app.command(context_settings={"allow_interspersed_args": False})
def trace(
    command: Annotated[list[str], Argument(help="The program to run, after `--`.")],
    out: Annotated[Path, Option(help="The cases file to write.")] = Path("cases.csv"),
    steps: Annotated[int, Option(min=1, help="The program's steps; counts are for one.")] = 1,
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
def report(store: Store = None, out: Out = None, as_json: Json = False) -> None:
    """Write CSV, plots and a page for each vendor in the store."""
    _hand_over("reporting.report", as_json, store=store, out=out)


@app.command()
def compare(
    baseline: Annotated[str, Option(help="A vendor, a run id or a run folder.")],
    target: Annotated[str, Option(help="Likewise.")],
    impl: Annotated[
        str | None, Option(help="The implementation on both sides.  [default: ops]")
    ] = None,
    baseline_impl: Annotated[str | None, Option(help="The baseline's, if it differs.")] = None,
    target_impl: Annotated[str | None, Option(help="The target's, if it differs.")] = None,
    op: Op = None,
    dtype: Dtype = None,
    store: Store = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Line up two vendors or two runs, case by case."""
    sides = ((baseline, baseline_impl or impl), (target, target_impl or impl))
    _hand_over("compare.compare", as_json, sides=sides, op=op, dtype=dtype, store=store, out=out)


@app.command("compile")
def compile_(
    vendor: Annotated[str, Option(help="cuda, rocm or ascend; for metax, only its limits.")],
    impl: Impl = None,
    op: Op = None,
    dtype: Dtype = None,
    spec: Spec = None,
    arch: Annotated[
        Many, Option(help="Only this architecture.  [default: all the vendor's]")
    ] = None,
    setup: Annotated[
        bool, Option("--setup", help="Install the vendor's compiler, and stop.")
    ] = False,
    store: Store = None,
    cases: Cases = None,
    shape: Shape = None,
    dim: Dim = None,
    profile: Profile = None,
    seed: Seed = None,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Put an implementation's kernels through a vendor's compiler, with no card."""
    _hand_over("jobs.compile_", **locals())


@app.command()
def tune(
    op: Op = None,
    dtype: Dtype = None,
    vendor: Vendor = None,
    cases: Cases = None,
    shape: Shape = None,
    dim: Dim = None,
    jobs: Jobs = None,
    as_json: Json = False,
) -> None:
    """Try launch plans for ops on this card, and save the best where ops finds them."""
    _hand_over("tune.tune", **locals())


@app.command("import")
def import_(
    file: Annotated[Path, Argument(help="A FlagGems result file or log.")],
    vendor: Annotated[str | None, Option(help="Needed if the file names none.")] = None,
    impl: Annotated[str, Option(help="The name to store the results under.")] = "flag_gems",
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Bring another tool's results into the store."""
    _hand_over("reporting.import_", as_json, file=file, vendor=vendor, impl=impl, store=store)


@app.command()
def doctor(
    vendor: Vendor = None,
    out: Annotated[
        Path | None, Option(help="The file to write.  [default: doctor.json in the store]")
    ] = None,
    store: Store = None,
    as_json: Json = False,
) -> None:
    """Say what this machine can do, and how to mend what it cannot."""
    _hand_over("doctor.doctor", as_json, vendor=vendor, out=out, store=store)


def main() -> None:
    gc.set_threshold(200_000)  # most of a short command is imports, which make no garbage
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack a character of the user's
        sys.stdout.reconfigure(errors="backslashreplace")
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
        print(json.dumps({"error": error.format_message(), "exit_status": 2}))
        return 2
