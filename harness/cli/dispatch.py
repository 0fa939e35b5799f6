"""Running a command: importing its module, and turning its errors into an exit status.

A command's module is imported only when it runs, since some need torch and others pandas.
"""

import contextlib
import importlib
import os
from pathlib import Path
from typing import Any, NoReturn

import typer

from ..model.errors import HarnessError, root_cause
from .streams import only_json_on_stdout, print_json
from .terminal import say_on_stderr

_INTERRUPTED = "interrupted; what was recorded is kept; {} goes on"


def import_command(module: str) -> Any:
    """Import a module of this package. Raises HarnessError if a dependency does not load."""
    try:
        return importlib.import_module(f".{module}", __package__)
    except (ImportError, OSError, RuntimeError) as error:
        raise HarnessError(
            f"the installed packages do not load ({root_cause(error)}); run `harness doctor`"
        ) from error


def dispatch(target: str, /, as_json: bool, **flags: Any) -> NoReturn:
    """Run `target`, a "module.function" of this package, and exit with the status it returns."""
    with only_json_on_stdout() if as_json else contextlib.nullcontext():
        raise typer.Exit(_run(target, as_json, flags))


def _run(target: str, as_json: bool, flags: dict[str, Any]) -> int:
    """Call the command named `module.function`, report its errors, and return the exit status."""
    module, function = target.split(".")
    try:
        if os.path.isfile(flags.get("cases") or "") and module != "nightly":
            from ..runs.workloads.files import screen

            # This refuses a malformed cases file before the seconds that torch takes to import.
            screen(Path(flags["cases"]))
        if module in ("jobs", "nightly", "program") and "emulate" in flags and not flags["ray"]:
            start_workers(flags["vendor"], flags["emulate"])
        return getattr(import_command(module), function)(as_json, **flags)
    except (HarnessError, OSError, KeyboardInterrupt) as error:
        command_to_continue = "the same command" if module == "tune" else "`harness resume`"
        message = str(error) or _INTERRUPTED.format(command_to_continue)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.strerror}: {str(error.filename)[:200]}"
        # An interrupted run carries its id and its findings in `so_far`.
        return report_error(message, as_json, **getattr(error, "so_far", {}))


def report_error(message: str, as_json: bool, **details: Any) -> int:
    """Print why the command could not do its job, and return the exit status for that."""
    say_on_stderr([f"harness: {message}"])
    if as_json:
        print_json({"error": message, **details, "exit_status": 2})
    return 2


def start_workers(vendor: str | None, emulate: bool, service: str = "") -> None:
    """Start the workers' parent process, so that it imports torch while this process does.

    Whether there is a GPU is guessed from the device files. A wrong guess costs an idle process.

    `service` names the module that the workers will serve from, if it is not the usual one.
    """
    from ..devices.vendors.facts import VENDORS
    from ..workers.worker import start_early

    device_files = (path for facts in VENDORS.values() for path in facts.device_files)
    has_gpu = any(map(os.path.exists, device_files))
    start_early(emulate or vendor == "cpu" or not has_gpu, service)
