"""Writes a script that reproduces one fault. It runs in a worker, where the inputs can be made.

Where it can, the script stands alone, so that it can be sent to a library's maintainers: it carries
the inputs, the expected values and a copy of the code that compares them. Any other script calls
`harness.replay`. The scripts for aten's operators are written by `aten_repro`.
"""

import base64
import dataclasses
import inspect
import io
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import jinja2
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..inputs.call import Call
from ..inputs.layouts import place
from ..judging.checks.calls import FunctionUnderTest
from ..judging.checks.values import calls_to_make
from ..judging.oracles import bound, closeness
from ..judging.oracles.oracle import RandomOracle
from ..judging.oracles.values import ValueOracle
from ..judging.prepared_case import CPU, PreparedCase
from ..model.case import Case
from ..model.faults import IMPORT_ERRORS, Kind
from ..project import implementations
from ..workers.setup import Setup
from .requests import Script, WriteRepro

# Only the harness can show these faults, since it marks memory and watches streams and loads.
_KINDS_THAT_NEED_HARNESS = (
    Kind.UNWRITTEN,
    Kind.STRAY_WRITE,
    Kind.STRAY_READ,
    Kind.MASKED_LOAD,
    Kind.STREAM,
    Kind.FALSE_HINT,  # an untrue promise to the compiler, as with `tl.multiple_of`
)
_MAX_STORED_ELEMENTS = 2**21  # larger tensors are not stored; the harness makes them again
_MAX_SHOWN_ELEMENTS = 16  # inputs this small are also printed in the script's header
# A race shows only by chance, so a script says "fixed" only after this many calls or seconds.
TRIES = 100
TRIES_S = 5.0
# A script cannot tell compiling from hanging, so its time limit allows this long for compiling.
_COMPILE_S = 600
_COMPILE_BEFORE_HANG_S = 15  # the allowance on a GPU when the fault itself is a hang
# A script's time limit is at most this, since `signal.alarm` takes a C int and `inf` is no literal.
LONGEST_TIMEOUT_S = 1e9


class _Source(str):
    """Python source code, which `repr` prints without quotes."""

    def __repr__(self) -> str:
        return str(self)


def script(
    under_test: FunctionUnderTest,
    function: str,
    is_called_directly: bool,
    setup: Setup,
    request: WriteRepro,
) -> Script:
    """Return the repro script for the request's finding.

    Parameters:
        under_test: The implementation and its op.
        function: The name of the function to call in the implementation's module.
        is_called_directly: Whether the harness calls that function directly, with no wrapper.
        setup: The worker's vendor, and whether that is emulated.
        request: The finding, and the paths as the user's machine sees them.
    """
    case, kind = Case.from_json(request.finding.case), request.finding.kind
    if case.tests_overflow and not setup.interpreted:
        setup = dataclasses.replace(setup, emulate=True)  # hollow tensors need the interpreter
    if request.finding.config and not case.invariant:  # force the autotune config that failed
        case = case.replace(config=case.config or under_test.default_config)
    needs_harness = (
        kind in _KINDS_THAT_NEED_HARNESS
        or case.scenario  # not a plain forward call
        or case.invariant
        or case.config  # an autotune config is forced
        or under_test.tolerance.overwrites  # some arguments are scratch memory
        or request.after  # the fault depends on earlier calls
        or request.finding.may_race  # the kernel's programs may race with each other
        or not is_called_directly
        or (kind == Kind.LAUNCH_LIMIT and setup.interpreted)
    )
    standalone = (
        None if needs_harness else _standalone_context(under_test, under_test.prepared(case))
    )
    compile_s = _COMPILE_S
    if kind == Kind.HANG:
        compile_s = _COMPILE_BEFORE_HANG_S if under_test.adapter.on_gpu else 0
    timeout_s = min(request.timeout_s, LONGEST_TIMEOUT_S)
    template = Path(__file__).with_name("repro.py.jinja").read_text()
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters["repr"] = repr
    environment.filters["comment"] = lambda text: " ".join(str(text).replace("\0", "").split())
    text = environment.from_string(template).render(
        finding=request.finding,
        needs_harness=standalone is None,
        is_import_error=request.finding.exception in IMPORT_ERRORS,
        case=case.to_json(),
        after=[earlier.to_json() for earlier in request.after],
        setup=setup,
        implementation=request.implementation,
        spec_files=request.spec_files,
        function=function,
        tolerance=under_test.tolerance,
        timeout_s=timeout_s,
        call_limit_s=math.ceil(timeout_s + compile_s),
        tries=TRIES,
        tries_s=TRIES_S,
        root=request.root,
        cwd=request.cwd,
        captured=request.captured,
        most_elements=setup.most_elements if setup.most_elements < math.inf else None,
        **(standalone or {}),
    )
    return Script(text.encode(errors="backslashreplace"), standalone is None)


def _standalone_context(
    under_test: FunctionUnderTest, prepared: PreparedCase
) -> dict[str, Any] | None:
    """Return the template's variables for a script without the harness, or None if it needs it."""
    inputs = [f"inputs[{index}]" for index in range(len(prepared.call.tensors))]
    arguments = arguments_source(prepared.call, inputs)
    if arguments is None:
        return None
    oracle = None if prepared.contract.raises else prepared.oracle(under_test.tolerance)
    if isinstance(oracle, RandomOracle):
        context = _sampler_context(prepared.call, oracle)
    else:
        context = _values_context(under_test, prepared)
    if context is None:
        return None
    return context | {
        "arguments": arguments,
        "contract": prepared.contract,
        "device": under_test.adapter.device.type,
        "loader": inspect.getsource(implementations.import_path),
    }


def arguments_source(call: Call, tensors: Sequence[str]) -> str | None:
    """Return the call's arguments as source code, or None if one of them has no literal.

    `tensors` has the expression for each tensor.
    """
    if not call.has_plain_containers:
        return None
    objects = _Source("generator"), _Source("torch.device(device)")
    leaves, structure = tree_flatten(call.bind(list(map(_Source, tensors)), *objects))
    literal = int | float | str | torch.dtype | torch.memory_format | None
    if not all(isinstance(leaf, literal) for leaf in leaves):
        return None
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, float) and not math.isfinite(leaf):
            leaves[index] = _Source(f'float("{leaf}")')
    args, kwargs = tree_unflatten(leaves, structure)
    return ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])


def _sampler_context(call: Call, oracle: RandomOracle) -> dict[str, Any] | None:
    """Return the template's variables for a random op, or None if its tests need the harness."""
    oracle_script = oracle.script()
    if oracle_script is None:
        return None
    # The modules to copy, and an expression that lists what is wrong with the draws.
    modules, faults_source = oracle_script
    return {
        "helpers": "\n\n\n".join(map(_copy_of, modules)),
        "sampler_faults": faults_source,
        "tensors_to_fill": [(place(arg.shape, arg.layout), arg.dtype) for arg in call.tensors],
        "takes_generator": call.takes_generator,
    }


def _values_context(under_test: FunctionUnderTest, prepared: PreparedCase) -> dict[str, Any] | None:
    """Return the template's variables for a script that stores its inputs and expected values.

    Return None if the tensors are too large to store. For each call that the harness makes on the
    case, the script gets the inputs, each result's exact values and error bound, and its leeway:
    the further error that is accepted from an algorithm that rounds differently.
    """
    result_sizes = (math.prod(result_type.shape) for result_type in prepared.result_types.values())
    if max(prepared.elements, *result_sizes, 0) > _MAX_STORED_ELEMENTS:
        return None
    calls = []
    for variant, _ in calls_to_make(under_test, prepared):  # the prepared case of each call
        oracle = None if prepared.contract.raises else under_test.oracle(variant)
        bounds = list(oracle.final()) if isinstance(oracle, ValueOracle) else []
        # The script can neither judge a large result in slices, nor pair values with indices.
        if any(expected.piece or expected.paired_with for _, expected in bounds):
            return None
        fields = {name: _fields_on_cpu(expected) for name, expected in bounds}
        leeways = oracle.leeways() if bounds and isinstance(oracle, ValueOracle) else {}
        leeway_fields = {name: _fields_on_cpu(leeway) for name, leeway in leeways.items()}
        calls.append((variant.tensors(CPU), fields, leeway_fields))
    buffer = io.BytesIO()
    torch.save(calls, buffer)
    first_inputs, _, first_leeways = calls[0]
    shown = {}
    if 0 < prepared.elements <= _MAX_SHOWN_ELEMENTS:
        shown = {
            arg.name: x.tolist() for arg, x in zip(prepared.call.tensors, first_inputs, strict=True)
        }
    changes = prepared.contract.effects.changes
    return {
        "helpers": "\n\n\n".join(map(_copy_of, [bound, closeness] if first_leeways else [bound])),
        "dtypes": {
            name: result_type.dtype
            for name, result_type in prepared.result_types.items()
            if result_type.dtype
        },
        "changes": {prepared.changed_name(index): index for index in changes},
        "data": base64.encodebytes(zlib.compress(buffer.getvalue(), 1)).decode().strip(),
        "shown": shown,
    }


def _fields_on_cpu(expected: bound.Expected | closeness.Leeway) -> dict[str, Any]:
    fields = vars(expected).items()
    return {name: x.cpu().clone() if torch.is_tensor(x) else x for name, x in fields}


def _copy_of(module: ModuleType) -> str:
    """Return a module's source without its docstring and its imports from the harness."""
    source = inspect.getsource(module).split('"""', 2)[2]
    return re.sub(r"^from \.\S* import (\([^)]*\)|.*)\n", "", source, flags=re.MULTILINE).strip()
