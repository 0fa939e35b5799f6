"""A script that shows one fault. Runs in a worker, where the inputs can be made."""

import base64
import inspect
import io
import textwrap
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from .. import implementations
from ..cases.layouts import lay_out, place
from ..judging.calls import Subject
from ..judging.contract import contract_of
from ..judging.judge import rounds
from ..judging.values import dues
from ..model.case import Case
from ..model.faults import RACE_HINT
from ..oracles import bound, draws
from ..workers.setup import Setup

_NEED_GUARDS = ("unwritten", "stray_write", "stray_read", "masked_load", "stream")
_MOST_ELEMENTS = 2**21  # of inputs stored with a script; larger ones are made again by the harness
_MOST_EMBEDDED = 2**18  # bytes; more go in a file beside the script
_TRIES, _TRIES_S = 100, 5.0  # before a script says "mended", since a race shows only by chance


@dataclass(frozen=True)
class Request:
    case: Case
    finding: dict[str, Any]
    timeout_s: float  # of a call
    # As the harness sees them: a worker on another machine has copies.
    implementation: implementations.Implementation
    spec_files: tuple[str, ...]
    root: str
    cwd: str
    after: tuple[Case, ...] = ()  # cases to judge first


def files(subject: Subject, function: str, setup: Setup, request: Request) -> dict[str, bytes]:
    """The contents of the script, and of any file beside it, by suffix."""
    case, kind, spec = request.case, request.finding["kind"], subject.spec
    guarded = bool(
        kind in _NEED_GUARDS
        or case.scenario
        or request.after
        or RACE_HINT in request.finding["suggests"]
        or not setup.implementations[0].path
        or (kind == "launch_limit" and setup.emulate)
        or (case.numel > _MOST_ELEMENTS and not spec.random)
    )
    template = Path(__file__).with_name("repro.py.jinja").read_text()
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["repr"] = repr
    environment.filters["comment"] = lambda text: " ".join(str(text).replace("\0", "").split())
    context = {} if guarded else _standalone(subject, request)
    script = environment.from_string(template).render(
        finding=request.finding,
        guarded=guarded,
        case=case.to_json(),
        after=[each.to_json() for each in request.after],
        setup=setup,
        implementation=request.implementation,
        spec_files=request.spec_files,
        function=function,
        bound_scale=subject.bound_scale,
        timeout_s=request.timeout_s,
        # A script cannot tell compiling from hanging, so it allows for start-up and a compile.
        wait_s=request.timeout_s + (15 if kind == "hang" else 600),
        tries=_TRIES,
        tries_s=_TRIES_S,
        root=request.root,
        cwd=request.cwd,
        **context,
    )
    beside = {".data": context["packed"]} if "packed" in context else {}
    return {".py": script.encode(errors="backslashreplace"), **beside}


def _standalone(subject: Subject, request: Request) -> dict[str, Any]:
    case, spec = request.case, subject.spec
    contract = contract_of(spec, case)
    args, kwargs = spec.call_args(case, [])
    arguments = [
        *spec.tensors,
        *map(_literal, args),
        *(f"{k}={_literal(v)}" for k, v in kwargs.items()),
    ]
    context = {
        "spec": spec,
        "contract": contract,
        "device": subject.adapter.device.type,
        "arguments": ", ".join(arguments + ["generator=own"] * bool(case.arg("generator"))),
        "loader": inspect.getsource(implementations.import_path),
        "helpers": _body(draws if spec.random else bound),
        "where": place(case.shape, case.layout(0)),
    }
    if spec.random:
        return {**context, "lambd": _literal(float(case.arg("lambd", 1.0)))}

    calls: list[Any] = []
    for each, _ in rounds(subject, case):
        values = subject.inputs(each)
        inputs = [lay_out(tensor.cpu(), case.layout(i)) for i, tensor in enumerate(values)]
        found = list(dues(subject, each, values, contract.dtype)) if contract.dtype else []
        shape = spec.out_shape(case)
        shape = found[0].values.shape if shape is None and found else shape or ()
        due = [t.cpu().reshape(shape).clone() for d in found for t in (d.values, d.allowed)]
        calls.append((inputs, *(due or [torch.zeros(shape, dtype=torch.float64)] * 2)))
    torch.save(calls, buffer := io.BytesIO())
    packed = zlib.compress(buffer.getvalue(), 1)
    if len(packed) > _MOST_EMBEDDED:
        return {**context, "packed": packed}
    shown = [t.tolist() for t in calls[0][0]] if 0 < case.numel <= 16 else []
    lines = textwrap.wrap(base64.b64encode(packed).decode(), 96)
    return {
        **context,
        "data": "\n".join(lines),
        "shown": dict(zip(spec.tensors, shown, strict=False)),
    }


def _literal(value: Any) -> str:
    return f'float("{value}")' if repr(value) in ("inf", "nan") else repr(value)


def _body(module: Any) -> str:
    """A module's source without its docstring."""
    return inspect.getsource(module).split('"""', 2)[2].strip()
