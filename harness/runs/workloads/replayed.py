"""The cases of a job that replays a program's captured calls."""

import math
from pathlib import Path

from reports.groups import abbreviated_list

from ...frontends.captured import folder as captured
from ...frontends.captured.function import CapturedSpec
from ...frontends.loading import Specs
from ...model.case import ATEN, Case
from ...model.errors import HarnessError
from ...model.settings import Settings
from .workload import Workload


def replayed(
    settings: Settings, specs: Specs, folder: Path, most_elements: float
) -> tuple[Specs, Workload, dict[Case, int]]:
    """Load the calls that were captured into `folder` as cases.

    Return the specs (the ops by name) with those cases, a `Workload` with the calls per step of
    each case that is timed, and how many of the program's calls each case stands for. A call is
    shrunk until no tensor has more than `most_elements` elements.
    """
    # With `share_tensors`, findings may quote the captured values, which are otherwise private.
    specs = captured.with_captured_calls(specs, folder, most_elements, settings.share_tensors)
    # An entry of the folder's index describes one captured call. `unknown` is an ordered set.
    entries, unknown = dict[Case, captured.Entry](), dict[str, None]()
    for entry in (entry for entry in captured.read_index(folder) if settings.chooses(entry.op)):
        if not isinstance(spec := specs.get(entry.op), CapturedSpec):
            unknown[entry.op] = None
            continue
        case = spec.inputs.case_of(entry.key)
        if not settings.dtype or case.dtype in settings.dtype:
            entries[case] = entry
    if functions := [op for op in unknown if not op.startswith(ATEN)]:
        raise HarnessError(f"the run has calls of {functions[0]}, which needs its --spec")
    notes = []
    if unknown:
        notes.append(f"This version of torch has no {abbreviated_list(list(unknown))} to replay.")
    if most_elements < math.inf:
        notes.append(
            f"With no GPU, each captured call is shrunk to {most_elements:,} elements. An op "
            "that the implementation lacks runs in the CPU's aten, which says nothing of a "
            "vendor's."
        )
    workload = Workload({case: entry.calls_a_step for case, entry in entries.items()}, tuple(notes))
    return specs, workload, {case: entry.calls for case, entry in entries.items()}
