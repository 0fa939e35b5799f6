"""Reading the calls that a run has stored. They are JSON and safetensors, so nothing is executed.

The tracer's `capture_files.py` describes the files. `index.json` lists the calls to replay.
"""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import safetensors
import safetensors.torch
import torch

from ...inputs.call import DeviceArg, GeneratorArg
from ...model.case import ATEN, FLOAT8S, FLOATS, INTEGERS
from ...model.errors import HarnessError
from ...model.faults import PRECISIONS
from ..aten import schemas
from ..loading import Specs
from ..tracer.harness_capture.operators import operator_of
from ..user.op import Op
from .aten import CapturedAtenOp
from .call import CapturedCall, CapturedTensor, Cut, SameTensor, layout_named
from .function import CapturedFunction, CapturedSpec
from .inputs import CapturedInputs

INDEX = "index.json"
# With no GPU, a replayed call is shrunk to this many elements: about two rows of an LLM's logits.
EMULATED_ELEMENTS = 2**17
# What reading a damaged file may raise.
_DAMAGE = (OSError, ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError)
_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)
_OBJECTS = {"device": DeviceArg(), "generator": GeneratorArg()}


class Entry(msgspec.Struct, frozen=True):
    """A call in the index.

    Attributes:
        calls: How many of the program's calls it stands for.
        calls_a_step: How often one step of the program makes a call with this op, shapes and
            options. Only one entry of such a group is timed, and the others have None.
        key: The hash that names the call's file.
    """

    op: str
    key: str
    calls: int = 1
    calls_a_step: float | None = None


def read_index(folder: Path) -> list[Entry]:
    try:
        return msgspec.json.decode((folder / INDEX).read_bytes(), type=list[Entry])
    except (OSError, msgspec.DecodeError) as error:
        raise HarnessError(f"{folder / INDEX} is missing or damaged: {error}") from error


def write_index(folder: Path, entries: list[Entry]) -> None:
    (folder / INDEX).write_bytes(msgspec.json.encode(entries))


def _file(folder: Path, kind: str, name: str, suffix: str) -> Path:
    """Return the path of a file in the subfolder `kind`. Its name must be a hash."""
    if not re.fullmatch(r"[0-9a-f]+", name):
        raise HarnessError(f"{folder} is damaged: {name[:40]!r} names none of its {kind}")
    return folder / kind / f"{name}{suffix}"


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    try:
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise HarnessError(f"the captured tensor {path} is missing or damaged: {error}") from error


def _values_in(path: Path) -> torch.Tensor:
    return read_tensors(path)["values"]


def _description(folder: Path, key: str) -> dict[str, Any]:
    return json.loads(_file(folder, "calls", key, ".json").read_bytes())


def files_of(folder: Path, key: str) -> list[Path]:
    """Return the file that describes a call, and those of its tensors."""
    digests = filter(None, (tensor["file"] for tensor in _description(folder, key)["tensors"]))
    tensors = (_file(folder, "tensors", digest, ".safetensors") for digest in digests)
    return [_file(folder, "calls", key, ".json"), *tensors]


def _tensor(folder: Path, facts: Mapping[str, Any]) -> CapturedTensor:
    """Return the captured tensor that `facts` describes; its values are read on demand."""
    shape, strides = (tuple(map(int, facts[name])) for name in ("shape", "strides"))
    if facts["dtype"] not in (*FLOATS, *INTEGERS, *FLOAT8S) or min((*shape, *strides, 0)) < 0:
        raise ValueError("a tensor has no such dtype, shape or strides")
    path = facts["file"] and _file(folder, "tensors", facts["file"], ".safetensors")
    return CapturedTensor(
        shape,
        facts["dtype"],
        layout_named(shape, strides, facts["is_aligned"]),
        functools.partial(_values_in, path) if path else None,
        facts["requires_grad"],
        facts["low"],
        facts["high"],
    )


def _cut(facts: Mapping[str, Any]) -> Cut:
    """Return an axis, such as the batch, along which only `kept` positions were stored."""
    queries, keys = (tuple(map(int, facts.get(name, ()))) for name in ("queries", "keys"))
    return Cut(int(facts["kept"]), dict(facts["inputs"]), facts["results"], queries, keys)


def _decoded(value: Any, tensors: list[CapturedTensor]) -> Any:
    """Return the argument that a stored JSON value encodes."""
    if isinstance(value, list):
        return [_decoded(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tuple":
        return tuple(_decoded(content, tensors))
    if kind == "dict":
        return {key: _decoded(item, tensors) for key, item in content.items()}
    if kind == "torch" and isinstance(constant := vars(torch)[content], _CONSTANTS):
        return constant
    if kind == "tensor":
        return tensors[content]
    return SameTensor(int(content)) if kind == "same" else _OBJECTS[content]


def _read_call(folder: Path, parameters: Sequence[str], key: str) -> CapturedCall:
    """Read one captured call from the folder, or raise HarnessError if it is damaged.

    If only a part of the call was stored, `unjudged` names the results that depend on the rest, and
    `is_summed` says that the call reduces over the axes that were cut.
    """
    try:
        described = _description(folder, key)
        tensors = [_tensor(folder, facts) for facts in described["tensors"]]
        args, kwargs = described["arguments"]
        kwargs = {name: _decoded(value, tensors) for name, value in kwargs.items()}
        call = CapturedCall.of(_decoded(args, tensors), kwargs, parameters)
        cuts = [_cut(facts) for facts in described["cuts"]]
        precision = tuple(name for name in described["precision"] if name in PRECISIONS)
        unjudged = tuple(map(str, described.get("unjudged", ())))
    except _DAMAGE as error:
        raise HarnessError(f"the call {key} in {folder} is missing or damaged: {error}") from error
    is_summed = bool(described.get("is_summed"))
    return CapturedCall(
        call.leaves, call.names, call.structure, cuts, precision, unjudged, is_summed
    )


def with_captured_calls(
    specs: Specs, folder: Path, most_elements: float, shares_tensors: bool = False
) -> Specs:
    """Return the specs (the ops by name), with the folder's calls as the cases of their ops.

    The calls of a user's function are left out if its spec is not among `specs`.

    Parameters:
        most_elements: A call with a larger tensor is shrunk to this size.
        shares_tensors: Whether reports may quote the captured values.
    """

    def inputs_of(op: str, parameters: Sequence[str]) -> CapturedInputs:
        return CapturedInputs(op, functools.partial(_read_call, folder, parameters), most_elements)

    specs = Specs(specs)
    for name in dict.fromkeys(entry.op for entry in read_index(folder)):
        overload = schemas.overload(name) if name.startswith(ATEN) else None
        spec: CapturedSpec
        # A view, or an op such as `empty`, computes no values that could be judged.
        if overload and operator_of(overload).computes:
            spec = CapturedAtenOp(name, inputs_of(name, operator_of(overload).parameters))
        elif isinstance(op := specs.get(name), Op):
            spec = CapturedFunction(op, inputs_of(name, op._parameter_names))
        else:
            continue
        spec.is_private = not shares_tensors
        specs[name] = spec
    return specs
