"""`harness check -- COMMAND`: capture a program's calls, judge them, and explain the wrong ones.

A *tracer*, which is loaded into the program's process, stores a sample of its calls with their
results. A *spec* describes an op of the user's, and may name the function whose calls to capture.
"""

import contextlib
import fnmatch
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from msgspec.structs import replace

from ...devices.vendors import adapters
from ...devices.vendors.facts import vendor_named
from ...frontends.captured import folder as captured
from ...frontends.loading import load_specs
from ...isolation.scratch import scratch_home
from ...isolation.time_limits import time_limit
from ...model.case import ATEN
from ...model.errors import HarnessError
from ...model.settings import DEFAULT_IMPL, Settings
from ...project import implementations
from ...project.implementations import EAGER_ATEN, Implementation
from ...store.folder import CAPTURED_FOLDER, writing_to
from ..executing.job import Job, open_job
from ..planning.plan import Plan, Progress
from ..planning.selection import spec_files_of
from ..results.verdict import RunVerdict
from ..workloads.capture import Capture, CaptureSettings, capture
from .commands import Interrupted
from .program_calls import CallJudge
from .program_findings import explain_calls
from .program_records import keep_calls
from .program_summary import notes_of, summary_of

# For each profile, a number of seconds and a number of elements. Capturing may take those seconds,
# and so may judging. Of a call that is too large to store whole, that many elements are stored.
_BUDGETS = {"quick": (20.0, 2**16), "default": (60.0, 2**18), "long": (600.0, 2**21)}


def _functions_of(settings: Settings) -> dict[str, dict[str, str]]:
    """Return where the tracer is to find the function of each chosen spec."""
    with scratch_home(), time_limit(settings.timeout):
        specs = [spec for spec in load_specs(spec_files_of(settings)).values() if spec.file]
    if specs and not any(spec.function for spec in specs):
        raise HarnessError(
            f"to capture the calls of {specs[0].name}, its spec must say where the function "
            f'lives, as in harness.Op("{specs[0].name}", reference, function="package.name")'
        )
    functions = {}
    for spec in (spec for spec in specs if spec.function and settings.chooses(spec.name)):
        if isinstance(function := spec.function, str):
            functions[spec.name] = {"name": function}
            continue
        function = getattr(function, "__self__", function)  # of `Function.apply`
        module, name = getattr(function, "__module__", ""), getattr(function, "__qualname__", "<")
        if "<" in name:
            raise HarnessError(
                f"a program cannot call the `function=` of {spec.name}, which has no name in any "
                "module. Give the function that the program calls"
            )
        if module.startswith("_harness_"):  # the program imports the spec's file by another name
            file = os.path.realpath(str(sys.modules[module].__file__))
            functions[spec.name] = {"name": f"{Path(file).stem}.{name}", "file": file}
        else:
            functions[spec.name] = {"name": f"{module}.{name}"}
    return functions


def _impl_to_load(settings: Settings, is_given: bool) -> Implementation | None:
    """Return the implementation that the program is to compute aten's ops with, if any.

    It is None if the user has chosen none, or has chosen aten itself.
    """
    if not is_given and settings.impl == (DEFAULT_IMPL,):
        return None
    if len(settings.impl) > 1:
        raise HarnessError("a program runs with one implementation: choose it with --impl")
    (impl,) = implementations.resolve(settings.impl)
    if not (impl.path or impl.is_aten):
        raise HarnessError(f"--impl {impl.name} cannot stand in for aten in a program")
    return impl if impl.path else None


def _with_the_programs_kernels(
    settings: Settings, logged: Capture, impl: Implementation | None
) -> tuple[Settings, str]:
    """Return settings under which a worker uses the same kernels as the program did.

    A kernel here is a library's function that the program ran in place of an aten op. The second
    result says why no worker can use them, or is "" if one can.
    """
    kernels = [kernel for call in logged.calls for kernel in call.kernels]
    kernels += [signature.kernel for _, signature in logged.unfinished if signature.kernel]
    # It is named by its path, since the default name "ops" would mean that none was chosen.
    if impl:
        return replace(settings, impl=(impl.module or impl.path,)), ""
    if not kernels:
        return replace(settings, impl=(DEFAULT_IMPL if settings.spec else EAGER_ATEN,)), ""
    first = kernels[0]
    if not first.path:
        return replace(settings, impl=(EAGER_ATEN,)), "its kernels are in no file"
    names = {k.op: k.import_name for k in kernels if k.import_name and k.path == first.path}
    settings = replace(settings, impl=(first.path,), names=names | settings.names)
    if first.library == "__main__":
        return settings, "its kernel is in the main script, which an import would run again"
    return settings, ""


@contextlib.contextmanager
def _private_folder(store: Path) -> Iterator[Path]:
    """Yield a folder in the store that only this user can read.

    It is removed afterwards, unless the block has moved it into a run.
    """
    with writing_to(store):
        store.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".capture-", dir=store.resolve()))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _refuse_nothing_captured(logged: Capture, settings: Settings) -> None:
    """Raise a HarnessError that says why no call of the program was captured."""
    ended = f"the program exited with status {logged.status}"
    if reasons := [signature.skipped for signature in logged.signatures if signature.skipped]:
        raise HarnessError(f"{ended}, and none of its calls could be stored: {reasons[0]}")
    if logged.errors:
        raise HarnessError(f"{ended}, and the tracer failed: {logged.errors[0]}")
    wanted = f"no call of {', '.join(settings.op)}" if settings.op else "no call of PyTorch"
    advice = ". The tracer needs a Python that reads PYTHONPATH: one started without -I, -E or -S"
    raise HarnessError(f"{ended}, and {wanted} was seen{'' if logged.status else advice}")


def check_program(
    settings: Settings,
    command: Sequence[str],
    is_impl_given: bool,
    stdout: IO[str] | None,
    progress_bars: "contextlib.AbstractContextManager[Progress]",
) -> tuple[Job, RunVerdict]:
    """Run a program, and return the finished job that has judged its calls, with its verdict.

    Parameters:
        is_impl_given: Whether the user has named `settings.impl`, and it is not just the default.
        stdout: Where the program's standard output goes, if not to ours.
        progress_bars: Is entered once the program has ended, and no longer needs the terminal.
    """
    vendor = vendor_named(settings.vendor or adapters.detect())
    if vendor.name != "cpu":
        adapters.require_gpu(vendor.name)
    functions, impl = _functions_of(settings), _impl_to_load(settings, is_impl_given)
    for pattern in settings.op:
        if not (pattern.startswith(ATEN) or fnmatch.filter(functions, pattern)):
            raise HarnessError(f"--op {pattern}: give an overload of aten, or an op of --spec")
    budget_s, part_elements = _BUDGETS[settings.profile]
    budget_s, disk_bytes = settings.budget or budget_s, round(settings.disk * 1e9)
    with _private_folder(Path(settings.store)) as folder:
        capturing = CaptureSettings(
            str(folder),
            vendor.device_type,
            settings.op or ["*"],
            functions,
            impl,
            budget_s,
            min(disk_bytes, shutil.disk_usage(folder).free // 2),
            part_elements,
        )
        logged = capture(command, capturing, stdout)
        if not (logged.calls or logged.launch_faults or logged.unfinished):
            _refuse_nothing_captured(logged, settings)
        entries = dict.fromkeys(captured.Entry(call.op, call.key) for call in logged.calls)
        captured.write_index(folder, list(entries))
        settings, why_no_replay = _with_the_programs_kernels(settings, logged, impl)
        # `--budget` is the whole program's here, and not each op's.
        plan = Plan(
            replace(settings, cases=str(folder), budget=0.0, vendor=vendor.name), is_capturing=True
        )
        # `call_counts` has the captured cases that the settings select.
        if logged.calls and settings.dtype and not plan.call_counts:
            raise HarnessError(f"the program made no call in {' or '.join(settings.dtype)}")
        with progress_bars as progress, open_job(plan, "check") as job:
            run = job.journal.run
            plan.move_captured(run.folder / CAPTURED_FOLDER)
            job.journal.writer.update(settings=replace(settings, cases=run.id))
            judge = CallJudge(job, logged, budget_s, why_no_replay)
            try:
                judge.judge_all(progress)
                explain_calls(job, logged, judge, progress)
            except KeyboardInterrupt:
                judge.why_no_replay = "the check was interrupted"
                explain_calls(job, logged, judge, progress)
                raise Interrupted(job.journal.run) from None
            finally:
                keep_calls(job, judge.impl, logged, judge.verdicts())
                program = summary_of(job, command, logged, judge, capturing)
                job.journal.writer.update(program=program)
                job.journal.add_notes(notes_of(judge))
            return job, job.finish()
