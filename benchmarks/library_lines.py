"""How often a finding names the line of a fault planted in a real library, for lines.md.

    python benchmarks/library_lines.py plant held-out mutants.jsonl [--share 0/4]
    python benchmarks/library_lines.py locate mutants.jsonl places.jsonl [--share 0/4]
    python benchmarks/library_lines.py score places.jsonl ...

`plant` draws mutants of the kernels in library_ops.py, keeps those that compile and fail a case,
and shrinks that case. `locate` asks for each one's lines as `harness check` does. Both use the
harness's own worker code, but in this process, so that the libraries are imported only once.
It needs liger-kernel 0.8.7, fla-core 0.6.2 and conch-triton-kernels 1.3, and no GPU.
"""

import argparse
import ast
import collections
import contextlib
import dataclasses
import inspect
import json
import os
import random
import signal
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from library_mutations import KINDS, Mutation, mutations_of

from harness.devices.triton_internals.interpreting.kernel_trace import KernelTrace, syntax_tree_of
from harness.devices.triton_internals.interpreting.overrides import Overrides
from harness.frontends.loading import load_specs
from harness.judging.oracles.oracle import Tolerance
from harness.model.case import GRADIENT, Case
from harness.model.faults import Fault, Outcome, Status
from harness.project.implementations import resolve
from harness.runs.explaining.findings import find_causes
from harness.service.requests import Judge, Locate
from harness.service.server import Server
from harness.workers.setup import Setup

OPS_FILE = Path(__file__).with_name("library_ops.py")
TOLERANCE = Tolerance(masked_lanes_are_zero=True)
_MUTANTS_WANTED = dict.fromkeys(KINDS, 2) | {"early return": 1, "wrong mask": 1}  # for each op
_TRIES = 4  # for each mutant that is wanted
_SHRINK_S = 3.0
_HANG_S = 60

Row = dict[str, Any]


class Libraries:
    """The libraries' kernels, loaded as in a worker that has no GPU."""

    def __init__(self) -> None:
        os.environ |= {"TRITON_INTERPRET": "1", "TRITON_F32_DEFAULT": "ieee"}
        (self._implementation,) = resolve([str(OPS_FILE)])
        setup = Setup((self._implementation,), "cpu", spec_files=(str(OPS_FILE),))
        self._server, self.specs = Server(setup, lambda event: None), load_specs(setup.spec_files)
        self._folder = tempfile.TemporaryDirectory()

    def judge(self, case: Case, compiles: bool = False) -> Outcome:
        """Judge a case in the interpreter. With `compiles`, Triton's compiler checks it too."""
        # The harness skips the slow compiler while any function is overridden, even a dummy one.
        with Overrides() if compiles else Overrides({print: print}):
            return self._server.answer(Judge(self._implementation.name, case, TOLERANCE))

    def locate(self, case: Case, fault: Fault, unshrunk: Sequence[Case]) -> Any:
        """Return the likely lines of a fault, and a note on why if there are none."""
        request = Locate(self._implementation.name, case, TOLERANCE, fault, tuple(unshrunk))
        return self._server.answer(request)

    @contextlib.contextmanager
    def planted(self, module: str, line: int, mutation: Mutation) -> Iterator[str]:
        """Put a mutant in place of the kernel defined at `line`, and yield the mutant's file.

        A mutant that hangs is stopped with KeyboardInterrupt.
        """
        from harness.devices.triton_internals.building import source  # it imports Triton

        members = map(source._innermost, vars(sys.modules[module]).values())
        kernel = next(
            member
            for member in members
            if isinstance(member, sys.modules["triton"].JITFunction)
            and (member.fn.__module__, syntax_tree_of(member.fn).lineno) == (module, line)
        )
        original = kernel.fn
        path = Path(tempfile.mkdtemp(dir=self._folder.name), Path(inspect.getfile(original)).name)
        path.write_text(mutation.applied(Path(inspect.getfile(original)).read_text()))
        (code,) = (
            code
            for code in compile(path.read_text(), path, "exec").co_consts
            if getattr(code, "co_firstlineno", 0) == original.__code__.co_firstlineno
            and code.co_name == original.__name__
        )
        mutant = types.FunctionType(code, original.__globals__, argdefs=original.__defaults__)
        mutant.__annotations__ = original.__annotations__
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.alarm(_HANG_S)

        def install(function: Callable[..., Any]) -> None:
            type(kernel).__init__(kernel, function, **kernel.rewriter.kwargs)
            source.bundle_of.cache_clear()

        try:
            install(mutant)
            yield str(path)
        finally:
            signal.alarm(0)
            install(original)


def _variable_types(run: Callable[[], Any]) -> tuple[KernelTrace, dict[str, dict[str, str]]]:
    """Return the trace of a run, and the type of each variable, by its function's name."""
    found: dict[str, dict[str, str]] = collections.defaultdict(dict)

    def on_event(frame: types.FrameType, event: str, _: Any) -> None:
        if event == "return" and "interpreter_semantic" in frame.f_globals:
            for name, value in frame.f_locals.items():
                if type(value).__name__ in ("int", "tensor"):
                    text = "int32" if type(value) is int else str(value.type.scalar)
                    shape = [int(size) for size in getattr(value, "shape", ())]
                    found[frame.f_code.co_name][name] = text.replace("64", "32") + str(shape or "")

    with (trace := KernelTrace(float("inf"))).recording():
        sys.setprofile(on_event)
        try:
            run()
        finally:
            sys.setprofile(None)
    return trace, found


def plant(libraries: Libraries, op: str, sizes: Sequence[dict[str, int]]) -> Iterator[Row]:
    """Yield a row for each mutant of the op's kernels that compiles, and fails a case."""
    inputs, rng = libraries.specs[op].inputs, random.Random(op)
    plain = [inputs.case_of_shape(size, "float32") for size in sizes]
    cases = [case.replace(scenario=scenario) for case in plain for scenario in ("", GRADIENT)]
    cases = [case for case in cases if libraries.judge(case).status == Status.PASS]
    print(op, "passes", *(case.id for case in cases), flush=True)
    with_gradients = [case for case in cases if case.scenario == GRADIENT] or cases
    trace, variables = _variable_types(lambda: libraries.judge(with_gradients[0]))
    by_kind = collections.defaultdict(list)
    for function in trace.functions:
        file, tree = inspect.getfile(function), syntax_tree_of(function)
        lines_run = {step.line.line for step in trace.operations if step.line.file == file}
        is_top_level, is_tiny = "." not in function.__qualname__, ast.unparse(tree).count("\n") <= 2
        for mutation in mutations_of(tree, lines_run, variables[tree.name], rng):
            if is_top_level and not is_tiny:
                by_kind[mutation.kind].append((function.__module__, tree.lineno, mutation))
    for kind, wanted in _MUTANTS_WANTED.items():
        for site in rng.sample(by_kind[kind], min(_TRIES * wanted, len(by_kind[kind]))):
            failure = None
            if wanted:
                with contextlib.suppress(KeyboardInterrupt), libraries.planted(*site):
                    failure = _failure(libraries, op, cases)
            if failure and not libraries.judge(Case.from_json(failure["case"])).faults:
                wanted -= 1
                module, line, mutation = site
                row = {"op": op, "module": module, "def": line}
                yield row | {"mutation": dataclasses.asdict(mutation)} | failure


def _failure(libraries: Libraries, op: str, cases: Sequence[Case]) -> Row | None:
    """Return the first failing case, shrunk, with its fault.

    Return None if no case fails, or if the mutant raises an exception or does not compile.
    """
    outcomes = ((case, libraries.judge(case)) for case in cases)
    case, outcome = next((pair for pair in outcomes if pair[1].status != Status.PASS), (None, None))
    if not (case and outcome and outcome.faults) or outcome.faults[0].exception:
        return None
    inputs = libraries.specs[op].inputs
    (cause,) = find_causes(inputs, {case: outcome.faults[0]}, libraries.judge, _SHRINK_S)
    if not libraries.judge(cause.case, compiles=True).fault(cause.fault.kind):
        return None
    fault = msgspec.to_builtins(cause.fault)
    return {"case": cause.case.to_json(), "fault": fault, "unshrunk": [case.to_json()]}


def locate(libraries: Libraries, row: Row) -> Row:
    """Add to a row of `plant` the lines that the harness names, each with whether it is right."""
    case, mutation = Case.from_json(row["case"]), Mutation(**row["mutation"])
    if row["module"] not in sys.modules:
        libraries.judge(case)
    with libraries.planted(row["module"], row["def"], mutation) as file:
        libraries.judge(case)
        began, fault = time.process_time(), msgspec.convert(row["fault"], Fault)
        places, note = libraries.locate(case, fault, [Case.from_json(x) for x in row["unshrunk"]])
    where = [
        msgspec.to_builtins(place) | {"right": place.file == file and place.line in mutation.lines}
        for place in places
    ]
    return row | {"where": where, "note": note, "seconds": time.process_time() - began}


def score(rows: Sequence[Row]) -> None:
    """Print the table of docs/reference/lines.md, from the rows of `locate`."""
    groups = {kind: [row for row in rows if row["mutation"]["kind"] == kind] for kind in KINDS}
    for library in ("liger", "fla", "conch"):
        groups[library] = [row for row in rows if row["op"].startswith(library)]
    print("| Fault | Mutants | First | Among the three | Stated as fact | Of those, right |")
    for name, group in (groups | {"all": list(rows)}).items():
        rights = [[place["right"] for place in row["where"]] for row in group]
        facts = [place["right"] for row in group for place in row["where"] if place["certain"]]
        first, named = sum(any(x[:1]) for x in rights), sum(map(any, rights))
        print(f"| {name} | {len(group)} | {first} | {named} | {len(facts)} | {sum(facts)} |")
    seconds = [row["seconds"] for row in rows]
    print(f"Locating took {sum(seconds) / len(seconds):.1f} s, and at most {max(seconds):.1f} s")


def _rows_in(*paths: Path) -> list[Row]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["plant", "locate", "score"])
    parser.add_argument("names", nargs="+")
    parser.add_argument("--share", default="0/1", help="I/N: do only every Nth part, from the Ith")
    options = parser.parse_args()
    if options.step == "score":
        return score(_rows_in(*map(Path, options.names)))
    first, every = map(int, options.share.split("/"))
    libraries, (given, output) = Libraries(), options.names
    if options.step == "plant":
        from library_ops import HALVES, SIZES

        ops = HALVES.get(given, [given])[first::every]
        rows: Iterator[Row] = (row for op in ops for row in plant(libraries, op, SIZES[op]))
    else:
        rows = (locate(libraries, row) for row in _rows_in(Path(given))[first::every])
    with open(output, "w") as file:
        for row in rows:
            print(json.dumps(row), file=file, flush=True)
    return None


if __name__ == "__main__":
    main()
