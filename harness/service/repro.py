"""A script that shows one fault. Runs in a worker, where the inputs can be made."""

import base64
import inspect
import io
import math
import re
import zlib
from pathlib import Path
from typing import Any

import jinja2
import torch

from ..inputs.call import GeneratorArg, TensorArg, leaves
from ..inputs.layouts import place
from ..judging.checks.calls import Subject
from ..judging.checks.values import rounds
from ..judging.oracles import bound
from ..judging.oracles.oracle import Distribution
from ..judging.oracles.values import ValueOracle
from ..judging.problem import CPU, Problem
from ..model.case import ATEN, Case
from ..model.faults import RACE_HINT, Kind
from ..project import implementations
from ..workers.setup import Setup
from .requests import Script, WriteRepro

_NEED_GUARDS = (
    Kind.UNWRITTEN,
    Kind.STRAY_WRITE,
    Kind.STRAY_READ,
    Kind.MASKED_LOAD,
    Kind.STREAM,
    Kind.FALSE_HINT,
)
_MOST_ELEMENTS = 2**21  # of inputs stored with a script; larger ones are made again by the harness
_TRIES, _TRIES_S = 100, 5.0  # before a script says "fixed", since a race shows only by chance


_LITERALS = (TensorArg, GeneratorArg, bool, int, float, str, type(None), torch.dtype)


def script(
    subject: Subject, function: str, as_offered: bool, setup: Setup, request: WriteRepro
) -> Script:
    """`as_offered` says that the implementation's `function` is called with nothing round it."""
    case, kind = Case.from_json(request.finding.case), request.finding.kind
    problem = subject.problem(case)
    needs_harness = (
        kind in _NEED_GUARDS
        or case.scenario
        or request.after
        or RACE_HINT in request.finding.suggests
        or not as_offered
        or case.op.startswith(ATEN)
        or (kind == Kind.LAUNCH_LIMIT and setup.interpreted)
        or not all(
            isinstance(x, _LITERALS) for x in leaves((problem.call.args, problem.call.kwargs))
        )
    )
    context = {} if needs_harness else _standalone(subject, problem)
    on_gpu = subject.adapter.on_gpu
    template = Path(__file__).with_name("repro.py.jinja").read_text()
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["repr"] = repr
    environment.filters["comment"] = lambda text: " ".join(str(text).replace("\0", "").split())
    text = environment.from_string(template).render(
        finding=request.finding,
        guarded=not context,
        case=case.to_json(),
        after=[each.to_json() for each in request.after],
        setup=setup,
        implementation=request.implementation,
        spec_files=request.spec_files,
        function=function,
        tolerance=subject.tolerance,
        timeout_s=request.timeout_s,
        # A script cannot tell compiling from hanging, so it allows for a compile.
        wait_s=math.ceil(request.timeout_s + (600 if kind != Kind.HANG else 15 * on_gpu)),
        tries=_TRIES,
        tries_s=_TRIES_S,
        root=request.root,
        cwd=request.cwd,
        **context,
    )
    return Script(text.encode(errors="backslashreplace"), not context)


def _standalone(subject: Subject, problem: Problem) -> dict[str, Any]:
    """Empty if the script cannot do without the harness."""
    call, contract = problem.call, problem.contract
    args, kwargs = call.bind(
        [_Source(f"inputs[{at}]") for at in range(len(call.tensors))], _Source("own")
    )
    context = {
        "contract": contract,
        "device": subject.adapter.device.type,
        "arguments": ", ".join(
            [*map(_literal, args), *(f"{k}={_literal(v)}" for k, v in kwargs.items())]
        ),
        "loader": inspect.getsource(implementations.import_path),
    }
    oracle = None if contract.raises else problem.oracle(subject.tolerance)
    if isinstance(oracle, Distribution):
        if not (script := oracle.script()):
            return {}
        blanks = [(place(arg.shape, arg.layout), arg.dtype) for arg in call.tensors]
        sampler = {"examine": script[1], "blanks": blanks, "own": call.takes_generator}
        return {**context, "helpers": "\n\n\n".join(map(_body, script[0])), **sampler}
    if (
        max(problem.elements, *(torch.Size(f.shape).numel() for f in problem.forms.values()), 0)
        > _MOST_ELEMENTS
    ):
        return {}

    calls: list[Any] = []
    for each, _ in rounds(subject, problem):
        oracle = None if contract.raises else each.oracle(subject.tolerance)
        pieces = list(oracle.final()) if isinstance(oracle, ValueOracle) else []
        if any(expected.piece for _, expected in pieces):
            return {}
        calls.append((each.tensors(CPU), {name: _on_the_host(e) for name, e in pieces}))
    torch.save(calls, buffer := io.BytesIO())
    packed = zlib.compress(buffer.getvalue(), 1)
    context |= {
        "helpers": _body(bound),
        "dtypes": {name: form.dtype for name, form in problem.forms.items() if form.dtype},
        "changes": {problem.changed_name(at): at for at in contract.effects.changes},
    }
    pairs = zip(call.tensors, calls[0][0], strict=True)
    shown = {arg.name: values.tolist() for arg, values in pairs if 0 < problem.elements <= 16}
    return {**context, "data": base64.encodebytes(packed).decode().strip(), "shown": shown}


def _on_the_host(expected: bound.Expected) -> dict[str, Any]:
    fields = vars(expected).items()
    return {name: x.cpu().clone() if torch.is_tensor(x) else x for name, x in fields}


class _Source(str):
    def __repr__(self) -> str:
        return str(self)


def _literal(value: Any) -> str:
    infinite = isinstance(value, float) and not math.isfinite(value)
    return f'float("{value}")' if infinite else repr(value)


def _body(module: Any) -> str:
    """Return a module's source without its docstring and its imports from the harness."""
    source = inspect.getsource(module).split('"""', 2)[2]
    return re.sub(r"^from \.\S* import (\([^)]*\)|.*)\n", "", source, flags=re.MULTILINE).strip()
