"""The process that builds the catalogue: its index, or the cases of the ops on standard input.

The index holds a few differing example calls of each overload. They are taken from OpInfo,
PyTorch's own table of op tests, and the cases are generated from them.
"""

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
from .cases import cases_from
from .examples import choose_examples
from .reference import Reference

_BATCH = 12  # the items that a process is handed at a time
_MAX_PROCESSES = 16
_SPARE_BYTES = 2**27  # the memory that a child may take beyond what it starts with
# Every example call that OpInfo gave, by overload. It is global so that forked processes have it.
_harvested: dict[str, list[Case]] = collections.defaultdict(list)


def _write(path: Path, data: Any) -> None:
    """Write JSON so that no reader ever sees half of it."""
    (draft := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(data))
    draft.replace(path)


def _in_parallel(task: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Return the result of `task` on each batch of the items, using several processes."""
    batches = [items[index : index + _BATCH] for index in range(0, len(items), _BATCH)]
    count = min(len(os.sched_getaffinity(0)), _MAX_PROCESSES, len(batches))
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork")) as processes:
        return list(processes.map(task, batches))


def _in_child_process(
    task: Callable[[str, Reference], Any], names: Sequence[str]
) -> dict[str, Any]:
    """Return the result of `task` for each op, from a child process, since aten may crash.

    After too many crashes, each op is tried in a process of its own, and one that keeps crashing
    there has no result. If `task` raises, which is a bug in the harness, the op's result is the
    exception's text.
    """

    def in_the_child(guard: Callable[..., Any]) -> dict[str, Any]:
        """Run the tasks. `guard` makes a call, or raises if that call crashed an earlier child."""
        _limit_memory()
        results = {}
        for name in names:
            try:
                results[name] = task(name, Reference(guard))
            except Exception as error:
                results[name] = f"{type(error).__name__}: {error}"
        return results

    try:
        max_crashes = 2 if len(names) > 1 else 6
        return isolated(in_the_child, lambda run: run(), max_crashes)
    except HarnessError:
        retried = (_in_child_process(task, [name]) for name in names if len(names) > 1)
        return {name: result for results in retried for name, result in results.items()}


def _harvest(indices: Sequence[int]) -> dict[str, list[Case]]:
    """Return the example calls, by overload, from the OpInfos at these indices."""
    infos = harvest.op_infos()
    return harvest.examples_in([infos[index] for index in indices])


def _chosen_examples(names: Sequence[str]) -> dict[str, list[Case]]:
    """Return the examples chosen for each of these overloads."""
    return _in_child_process(
        lambda name, reference: choose_examples(name, _harvested, reference.works), names
    )


def _limit_memory() -> None:
    """Limit this process's memory, so that aten fails at once to allocate a very large result."""
    limit = psutil.Process().memory_info().vms + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))


def _generate(names: Sequence[str]) -> None:
    """Write the cases of each op. If none can be generated, its examples are its cases."""
    examples = {name: list(map(Case.from_json, catalogue.index().examples[name])) for name in names}
    results = _in_child_process(
        lambda name, reference: cases_from(name, examples[name], reference), names
    )
    for name in names:
        cases = results.get(name, "")
        if isinstance(cases, str):
            # The examples become fixed cases of every profile. None is resized or timed.
            cases = catalogue.Cases(dict.fromkeys(examples[name], True), [], [], [], bug=cases)
        _write(catalogue.cases_path(name), cases.to_json())


def _why_no_example(name: str) -> str:
    """Return why an overload that no rule leaves out has no example.

    Its siblings are the overloads of the same operator, whose examples it may borrow.
    """
    op = schemas.overload(name)
    keys = (
        "CPU",
        "CompositeImplicitAutograd",
        "CompositeExplicitAutograd",
        "CompositeExplicitAutogradNonFunctional",
    )
    if not any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys):
        return "it has no kernel on the CPU, where the reference runs"
    if any(each in _harvested for each in schemas.siblings(name)):
        return "it takes no example of itself or a sibling, with real results"
    return "no sample of OpInfo calls it"


def _build_index() -> None:
    """Write the catalogue's index: each overload's example calls, or why it is left out."""
    for batch in _in_parallel(_harvest, range(len(harvest.op_infos()))):
        for name, examples in batch.items():
            _harvested[name] += examples
    reasons = {name: families.why_left_out(name) for name in schemas.all_names()}
    candidates = [
        name
        for name, reason in reasons.items()
        if not reason and any(sibling in _harvested for sibling in schemas.siblings(name))
    ]
    chosen = {}
    for batch in _in_parallel(_chosen_examples, candidates):
        for name, cases in batch.items():
            if isinstance(cases, str):
                reasons[name] = f"the harness has a bug: {cases}"
            elif cases:
                chosen[name] = [case.to_json() for case in cases]
    left_out = {
        name: why or _why_no_example(name) for name, why in reasons.items() if name not in chosen
    }
    _write(catalogue.index_path(), [chosen, left_out])


def main() -> None:
    """Generate the cases of the ops named on standard input or, if there are none, the index."""
    warnings.simplefilter("ignore")
    if names := sys.stdin.read().split():
        import torch._dynamo  # noqa: F401 - the meta device needs it, and each child would import it

        catalogue.index()  # cached here, so that no child reads it again
        missing = [name for name in names if not catalogue.cases_path(name).is_file()]
        _in_parallel(_generate, missing or names[:1])
    else:
        _build_index()
