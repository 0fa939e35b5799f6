"""Making the runs that a comparison lacks for one vendor: `--run-missing`.

They get the best *evidence* that this machine can give: measured if it has the vendor's device, and
otherwise emulated in Triton's interpreter and compiled.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from ...devices.triton_internals.building import ascend
from ...devices.vendors import adapters
from ...devices.vendors.facts import VENDORS
from ...model.record import Evidence, Measure
from ...model.settings import Settings
from ...project import implementations
from ...store.folder import Run, calls_of, captured_folder, runs_in
from ..planning.plan import Progress
from ..results.sides import has_source_hash, with_reference_runs
from .check import FaultFilter, check
from .commands import Stage, carry_out
from .compile import compile_all
from .sweep import bench


def _includes(stored: Sequence[str], wanted: Sequence[str]) -> bool:
    """Return whether one choice of ops or dtypes includes another. An empty choice means all."""
    return not stored or (bool(wanted) and set(wanted) <= set(stored))


def _is_stored(settings: Settings, measure: Measure, evidence: Evidence, any_profile: bool) -> bool:
    """Return whether a complete run of the current source has every chosen op and dtype.

    The run must have records of this `measure`, such as accuracy, obtained by this `evidence`. Runs
    that ship with the harness count too.

    It must also be of the chosen profile (unless `any_profile`), spec files and captured calls.
    """
    (impl,) = implementations.resolve(settings.impl)
    source_hash = impl.version().source_hash
    runs = [
        run
        for run in runs_in(Path(settings.store), [])
        if run.vendor == settings.vendor and has_source_hash(run, impl.name, source_hash)
    ]
    captured = captured_folder(Path(settings.store), settings.cases)

    def has_the_cases(run: Run) -> bool:
        if captured:
            return calls_of(Path(settings.store), run) == captured
        return not run.settings.has_users_cases

    spec_hashes = {implementations.source_hash(Path(f)) for f in settings.spec if Path(f).is_file()}
    return any(
        run.complete
        and run.header.evidence == evidence
        and run.header.ops.get(impl.name, {}).get(measure)
        and (any_profile or run.header.profile == settings.profile)
        and has_the_cases(run)
        and _includes(run.settings.op, settings.op)
        and _includes(run.settings.dtype, settings.dtype)
        and all(run.settings.chooses(op) for op in settings.op)
        and has_source_hash(run, impl.name, source_hash)
        and spec_hashes <= set(run.header.files.values())
        for run in with_reference_runs(runs, settings.vendor, impl.name)
    )


def make_missing(
    settings: Settings, any_profile: bool, should_explain: FaultFilter, progress: Progress
) -> Iterator[str]:
    """Make the runs that the store lacks, and yield a warning for each that cannot be made.

    Parameters:
        settings: They name one vendor and one implementation.
        any_profile: A stored run counts whatever its profile.
        should_explain: Says which faults are shrunk and reported in detail.
    """
    vendor = VENDORS[settings.vendor]
    is_stored = functools.partial(_is_stored, settings, any_profile=any_profile)
    check_stage = functools.partial(check, should_explain=should_explain)

    def vendor_progress(title: str, steps: int) -> Callable[[], None]:
        return progress(f"{vendor.name}: {title}", steps)

    def run_stage(command: str, stage: Stage, emulate: bool = False) -> Iterator[str]:
        """Make a run of this one stage, and yield a warning if it is inconclusive."""
        job_settings = replace(settings, emulate=emulate and vendor.name != "cpu")
        for job, verdict in carry_out(command, job_settings, [stage], vendor_progress, None):
            if verdict.exit_status == 2:
                run = job.journal.run
                notes = () if run.header.ops else run.header.notes
                yield " ".join([f"The run {run.id} could not judge everything.", *notes])

    if vendor.name != "cpu" and adapters.works(vendor.name):
        if not is_stored(Measure.ACCURACY, Evidence.MEASURED):
            yield from run_stage("check", check_stage)
        if not is_stored(Measure.LATENCY, Evidence.MEASURED):
            yield from run_stage("bench", bench)
        return
    if is_stored(Measure.ACCURACY, Evidence.MEASURED):
        return
    if not is_stored(Measure.ACCURACY, Evidence.EMULATED):
        yield from run_stage("check", check_stage, emulate=True)
    if settings.impl == (implementations.EAGER_ATEN,):  # it has no Triton kernel to compile
        return
    # `target` is Triton's backend, architecture and warp size for the vendor.
    if vendor.target[0] == "npu" and not ascend.is_set_up():
        yield "Nothing was compiled for ascend: run `harness compile --vendor ascend --setup`."
    elif vendor.name != "cpu" and not is_stored(Measure.COMPILE, Evidence.COMPILED):
        # Build only for the architecture that emulation stands in for.
        emulated = [name for name in vendor.architectures if name.endswith(str(vendor.target[1]))]
        yield from run_stage("compile", functools.partial(compile_all, emulated))
