"""The runs that one side of a comparison lacks, with the best evidence that this machine gives."""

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
from ...store.folder import runs_in
from ..planning.plan import Progress
from ..results.sides import is_of_source, with_reference_runs
from .check import Wanted, check
from .commands import STAGES, Stage, carry_out
from .compile import compile_all


def _is_stored(
    settings: Settings, measure: str, evidence: tuple[str, ...], any_profile: bool
) -> bool:
    """Whether a complete run of this very source has every chosen op and dtype."""
    (own,) = implementations.resolve(settings.impl)
    source = own.version().source_hash
    runs = [
        run
        for run in runs_in(Path(settings.store), [])
        if run.vendor == settings.vendor and is_of_source(run, own.name, source)
    ]
    specs = {implementations.source_hash(Path(f)) for f in settings.spec if Path(f).is_file()}
    for run in with_reference_runs(runs, settings.vendor, own.name):
        header, its = run.header, run.header.settings or Settings()
        held = header.ops.get(own.name, {}).get(measure)
        if not (held and run.complete) or its.own_cases:
            continue
        chosen = ((its.op, settings.op), (its.dtype, settings.dtype))
        covers = all(not had or (wanted and set(wanted) <= set(had)) for had, wanted in chosen)
        covers = covers and all(its.chooses(op) for op in settings.op)
        alike = header.evidence in evidence and (any_profile or header.profile == settings.profile)
        if (
            covers
            and alike
            and is_of_source(run, own.name, source)
            and specs <= {*header.files.values()}
        ):
            return True
    return False


def make_missing(
    settings: Settings, any_profile: bool, explains: Wanted, progress: Progress
) -> Iterator[str]:
    """For `settings.vendor` and one implementation. Gives a warning for what it cannot make."""
    vendor = VENDORS[settings.vendor]
    stages: dict[str, Sequence[Stage]] = {
        "check": [functools.partial(check, explains=explains)],
        "bench": STAGES["bench"],
    }
    stored = functools.partial(_is_stored, settings, any_profile=any_profile)

    def titled(title: str, steps: int) -> Callable[[], None]:
        return progress(f"{vendor.name}: {title}", steps)

    def make(command: str, stages: Sequence[Stage], emulate: bool = False) -> Iterator[str]:
        own = replace(settings, emulate=emulate and vendor.name != "cpu")
        for job, status in carry_out(command, own, stages, titled, None):
            if status == 2:
                run = job.journal.run
                notes = () if run.header.ops else run.header.notes
                yield " ".join([f"The run {run.id} could not judge everything.", *notes])

    if vendor.name != "cpu" and adapters.works(vendor.name):
        for command, measure in (("check", Measure.ACCURACY), ("bench", Measure.LATENCY)):
            if not stored(measure, (Evidence.MEASURED,)):
                yield from make(command, stages[command])
        return
    if stored(Measure.ACCURACY, (Evidence.MEASURED,)):
        return
    if not stored(Measure.ACCURACY, (Evidence.EMULATED,)):
        yield from make("check", stages["check"], emulate=True)
    if vendor.target[0] == "npu" and not ascend.is_set_up():
        yield "Nothing was compiled for ascend: run `harness compile --vendor ascend --setup`."
    elif vendor.name != "cpu" and not stored(Measure.COMPILE, (Evidence.COMPILED,)):
        emulated = [name for name in vendor.architectures if name.endswith(str(vendor.target[1]))]
        yield from make("compile", [functools.partial(compile_all, emulated)])
