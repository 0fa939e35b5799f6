"""The process that builds the catalogue: its index, or the cases of the ops on standard input."""

import collections
import json
import multiprocessing
import os
import resource
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch

from ...isolation.child import isolated
from ...model.case import Case
from ...model.errors import HarnessError
from . import catalogue, families, harvest, schemas
from .cases import Reference, grown
from .forms import forms_of

_BATCH, _MOST_PROCESSES = 12, 16
_MORE_BYTES = 2**27
_examples: dict[str, list[Case]] = collections.defaultdict(list)


def _write(path: Path, data: Any) -> None:
    (draft := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(data))
    draft.replace(path)


def _in_parallel(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """`work` is given the items in batches."""
    batches = [items[at : at + _BATCH] for at in range(0, len(items), _BATCH)]
    count = min(len(os.sched_getaffinity(0)), _MOST_PROCESSES, len(batches))
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork")) as processes:
        return list(processes.map(work, batches))


def _guarded(work: Callable[[str, Reference], Any], names: Sequence[str]) -> dict[str, Any]:
    """aten does not check every argument. An op that keeps ending the process gives nothing."""

    def limited(guard: Callable[..., Any]) -> dict[str, Any]:
        _limit_memory()
        return {name: work(name, Reference(guard)) for name in names}

    try:
        return isolated(
            limited,
            lambda run: run(),
            2 if len(names) > 1 else 6,
        )
    except HarnessError:
        return {k: v for name in names if len(names) > 1 for k, v in _guarded(work, [name]).items()}


def _harvest(places: Sequence[int]) -> dict[str, list[Case]]:
    infos = harvest.op_infos()
    return harvest.examples_in([infos[at] for at in places])


def _forms(names: Sequence[str]) -> dict[str, list[Case]]:
    return _guarded(lambda name, reference: forms_of(name, _examples, reference.works), names)


def _limit_memory() -> None:
    """A result that grows with the square of a size is then refused at once."""
    most = psutil.Process().memory_info().vms + _MORE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1]))


def _grow(names: Sequence[str]) -> None:
    examples = {name: list(map(Case.from_json, catalogue.index().forms[name])) for name in names}
    found = _guarded(lambda name, reference: grown(name, examples[name], reference), names)
    for name in names:
        cases = found.get(name) or catalogue.Cases(dict.fromkeys(examples[name], True), [], [], [])
        _write(catalogue.cases_path(name), cases.to_json())


def _why_none(name: str) -> str:
    op = schemas.overload(name)
    keys = (
        "CPU",
        "CompositeImplicitAutograd",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
    )
    if not any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys):
        return "it has no kernel on the CPU, where the reference runs"
    if any(each in _examples for each in schemas.siblings(name)):
        return "it takes no example of itself or a sibling, with real results"
    return "no sample of OpInfo calls it"


def _build_index() -> None:
    for found in _in_parallel(_harvest, range(len(harvest.op_infos()))):
        for name, examples in found.items():
            _examples[name] += examples
    reasons = {name: families.why_left_out(name) for name in schemas.all_names()}
    hopeful = [
        n
        for n, why in reasons.items()
        if not why and any(s in _examples for s in schemas.siblings(n))
    ]
    forms = {n: own for found in _in_parallel(_forms, hopeful) for n, own in found.items() if own}
    left_out = {name: why or _why_none(name) for name, why in reasons.items() if name not in forms}
    _write(
        catalogue.index_path(),
        [{n: [c.to_json() for c in own] for n, own in forms.items()}, left_out],
    )


def main() -> None:
    warnings.simplefilter("ignore")
    if names := sys.stdin.read().split():
        import torch._dynamo  # noqa: F401 - the meta device needs it, and each child would import it

        catalogue.index()
        _in_parallel(
            _grow, [name for name in names if not catalogue.cases_path(name).is_file()] or names[:1]
        )
    else:
        _build_index()
