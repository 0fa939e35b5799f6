"""A definition of SOL-ExecBench or flashinfer-bench, with its workloads.

A definition is a benchmark problem as JSON: a reference, and tensors whose shapes are made of named
sizes ("axes"). An axis is constant (`const`), variable (`var`) or a formula (`expr`). A workload is
one listed call, with a value for each variable axis.
"""

import ast
import functools
import inspect
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from ...inputs.parameters import Domain, TensorParameter
from ...inputs.sizes import Dim, Size, Sizes
from ...judging.oracles.bound import as_tensor, flatten
from ...model.errors import HarnessError
from ...model.grade import ProblemSource
from . import definition_values as values
from .convention import Convention
from .problem import Problem, Workload, module_from

_FUNCTIONS = {"min": min, "max": max, "len": len, "abs": abs, "all": all}
# A constraint that names the axis at which offsets end, as `total_q == qo_indptr[-1].item()` does.
_TOTAL = re.compile(r"(\w+) == (\w+)\[-1\]")
# Each of these inputs is split into sequences along its first dim by the offsets beside it, even if
# no constraint says so.
_USUAL_OFFSETS = {
    "q": "qo_indptr",
    "q_nope": "qo_indptr",
    "k": "kv_indptr",
    "kv_indices": "kv_indptr",
}
_MULTIPLE = re.compile(r"(?:multiple of|divisible by) (\d+)")  # in the description of an axis
_CHUNK = 2**24  # the elements that are compared at a time
# The sizes of the workloads that are made up for a definition that has none.
_MADE_UP_SIZES = ((2, 16), (5, 67), (16, 512))  # of an axis that counts sequences, and of any other
_MOST_MADE_UP = 2**30  # elements in one tensor; several axes may multiply to more than a GPU holds
_COUNTS_SEQUENCES = re.compile(r"batch|num_seqs|len_|heads")


@functools.cache
def _names_in(expression: str) -> set[str]:
    names = {node.id for node in ast.walk(ast.parse(expression)) if isinstance(node, ast.Name)}
    return names - _FUNCTIONS.keys()


class Definition(Problem):
    """A loaded definition. Its `var` axes may take any values that meet its constraints."""

    def __init__(self, source: ProblemSource) -> None:
        super().__init__(source)
        data = source.definition
        self._inputs, self._outputs, axes = data["inputs"], data["outputs"], data["axes"]
        self._module = module_from(source.reference, f"{source.path} (its reference)")
        self._generator = data.get("custom_inputs_entrypoint")
        for name in filter(None, ("run", self._generator)):
            if not callable(getattr(self._module, name, None)):
                raise HarnessError(f"its reference defines no function `{name}`")
        self.function = self._module.run
        parameters = list(inspect.signature(self.function).parameters)
        if sorted(parameters) == sorted(self._inputs):  # a tool may have sorted the JSON's keys
            self._inputs = {name: self._inputs[name] for name in parameters}
        self._constants = {n: axis["value"] for n, axis in axes.items() if axis["type"] == "const"}
        self._derived = {
            n: axis["expression"] for n, axis in axes.items() if axis["type"] == "expr"
        }
        self._constraints = data.get("constraints") or []
        variable = [name for name, axis in axes.items() if axis["type"] == "var"]
        # A constraint such as `len_indptr == batch_size + 1` makes a variable axis a formula, if
        # every workload obeys it.
        for constraint in self._constraints:
            name, _, formula = map(str.strip, constraint.partition("=="))
            if name in variable and formula and _names_in(formula) <= axes.keys() - {name}:
                given = ({**self._constants, **w["axes"]} for w in source.workloads)
                if _names_in(formula).isdisjoint(self._derived) and all(
                    eval(constraint, _FUNCTIONS, sizes) for sizes in given
                ):
                    variable.remove(name)
                    self._derived[name] = formula
        # For each input of offsets, the axis whose value is its last element.
        self._totals = {
            offsets: self._inputs[name]["shape"][0]
            for name, offsets in _USUAL_OFFSETS.items()
            if offsets in self._inputs and self._inputs.get(name, {}).get("shape")
        }
        self._totals |= {m[2]: m[1] for m in map(_TOTAL.match, self._constraints) if m}
        self.workloads = [
            Workload({name: given["axes"][name] for name in variable}, given)
            for given in source.workloads
        ] or self._made_up_workloads(variable)
        self.axes = [self._axis(name, axes[name].get("description") or "") for name in variable]
        self._axis_of_scalar = self._scalars_that_repeat_axes(variable)
        self.parameter_names = list(self._inputs)
        entry_points = ("run", source.name, "kernel_function", "custom_kernel", "forward")
        self.convention = Convention(entry_points, tuple(self._outputs), len(self._inputs))
        for tensor in (*self._inputs.values(), *self._outputs.values()):
            self._shape(tensor, self._all_axes(self.workloads[0].sizes))  # to report mistakes now
            values.dtype_named(tensor["dtype"])
        self._note_generated_inputs()

    def _axis(self, name: str, description: str) -> Size:
        """Return a variable axis. Some problems say only in words what it must be a multiple of."""
        listed = [workload.sizes[name] for workload in self.workloads]
        steps = [int(step) for step in _MULTIPLE.findall(description) if int(step)]
        step = next((step for step in steps if math.gcd(*listed) % step == 0), 1)
        return Size(name, listed[0], step=step, takes_zero=False)

    def _scalars_that_repeat_axes(self, variable: list[str]) -> dict[str, str]:
        """Return the variable axis of each scalar input that only passes that size as a number.

        Such a scalar equals the axis in every workload. That may be chance if the size never
        changes, so the scalar's name must then begin with the axis's, as `batch_size_scalar` does.
        """
        found = {}
        for name, axis in itertools.product(self._inputs, sorted(variable, key=len)):
            given = [w.given.get("inputs", {}).get(name, {}).get("value") for w in self.workloads]
            is_equal = given == [workload.sizes[axis] for workload in self.workloads]
            if is_equal and (name.startswith(axis) or (len(set(given)) > 1 and name not in found)):
                found[name] = axis
        return found

    def _note_generated_inputs(self) -> None:
        """Add a note for the user if a missing scalar or file has to be made up."""
        scalars = {name for name, tensor in self._inputs.items() if tensor.get("shape") is None}
        missing = {name for w in self.source.workloads for name in scalars - w["inputs"].keys()}
        if missing and not self._generator:
            self.notes.append(f"a workload gives no value for {min(missing)}, so one was made up")
        stored = (x for w in self.workloads for x in w.given.get("inputs", {}).values())
        if any(x.get("type") == "safetensors" and not self._file_of(x) for x in stored):
            self.notes.append("its safetensors files are absent, so those inputs were generated")

    def _made_up_workloads(self, variable: list[str]) -> list[Workload]:
        """Return workloads for a definition that lists none, given its variable axes."""
        if variable:
            self.notes.append("the problem has no workloads, so its sizes were made up")
        tried = [
            {name: few if _COUNTS_SEQUENCES.search(name) else many for name in variable}
            for few, many in _MADE_UP_SIZES[: 3 if variable else 1]
        ]
        first, *larger = map(Workload, list(filter(self.allows, tried)) or tried)
        return [first, *(each for each in larger if self.largest_tensor(each) <= _MOST_MADE_UP)]

    def _all_axes(self, sizes: Sizes) -> dict[str, int]:
        """Return the value of every axis, given those of the variable ones."""
        axes, waiting = {**self._constants, **sizes}, dict(self._derived)
        while ready := [name for name in waiting if _names_in(waiting[name]) <= axes.keys()]:
            axes |= {name: int(eval(waiting.pop(name), _FUNCTIONS, axes)) for name in ready}
        if waiting:
            raise HarnessError(f"the axis {min(waiting)} depends on an axis that is not defined")
        return axes

    def _shape(self, tensor: Mapping[str, Any], axes: Sizes) -> tuple[int, ...]:
        for dim in tensor.get("shape") or ():
            if not _names_in(str(dim)) <= axes.keys():
                raise HarnessError(f"a shape has the axis {dim}, which is not defined")
        return tuple(eval(str(dim), _FUNCTIONS, axes) for dim in tensor.get("shape") or ())

    def _broken_constraint(self, known: Mapping[str, Any]) -> str | None:
        """Return the first constraint that the known values break, or None."""
        testable = (c for c in self._constraints if _names_in(c) <= known.keys())
        return next((c for c in testable if not eval(c, {**_FUNCTIONS, **known})), None)

    def allows(self, sizes: Sizes) -> bool:
        """Return whether the sizes meet the constraints, and give at least one sequence."""
        axes = self._all_axes(sizes)
        offsets = (self._inputs[name] for name in self._totals if name in self._inputs)
        # A single sequence already needs two offsets.
        if any(self._shape(tensor, axes) < (2,) for tensor in offsets):
            return False
        return min(axes.values(), default=0) >= 0 and not self._broken_constraint(axes)

    def declared_tensors(self) -> list[TensorParameter]:
        """Return the definition's tensor inputs, with a named dim for each size that varies."""
        sizes = self.workloads[0].sizes
        axes = self._all_axes(sizes)

        def dims_of(tensor: Mapping[str, Any]) -> tuple[Dim, ...]:
            pairs = zip(tensor["shape"], self._shape(tensor, axes), strict=True)
            return tuple(Dim((dim,)) if dim in sizes else Dim((), size) for dim, size in pairs)

        return [
            # `Domain.MADE` says that the values come from `make`, and not from the harness.
            TensorParameter(name, dims_of(tensor), tensor["dtype"], Domain.MADE)
            for name, tensor in self._inputs.items()
            if tensor.get("shape") is not None
        ]

    def largest_tensor(self, workload: Workload) -> int:
        axes, tensors = self._all_axes(workload.sizes), {**self._inputs, **self._outputs}
        return max(math.prod(self._shape(tensor, axes)) for tensor in tensors.values())

    def _file_of(self, stored: Mapping[str, Any]) -> Path | None:
        """Return the file of a stored input. Its path may start at any folder above the problem."""
        candidates = (folder / stored["path"] for folder in Path(self.source.path).parents)
        return next(filter(Path.is_file, candidates), None)

    def make(self, workload: Workload, device: torch.device, varies: bool) -> tuple[Any, ...]:
        """Return a workload's arguments: given scalars, and stored or generated tensors.

        `workload.given` is the workload's JSON, which gives each input a "type". The definition's
        own generator makes the inputs that are "custom", or that have no type.

        If `varies`, a norm's weight and bias are random, and not the usual ones and zeros.
        """
        axes, given = self._all_axes(workload.sizes), workload.given.get("inputs", {})
        made = {name: x["value"] for name, x in given.items() if x.get("type") == "scalar"}
        made |= {name: axes[axis] for name, axis in self._axis_of_scalar.items()}
        if self._generator:
            known = {**workload.given.get("axes", {}), **axes, **made}  # some are never declared
            generated = getattr(self._module, self._generator)(known, device)
            is_custom = (n for n in generated if given.get(n, {}).get("type", "custom") == "custom")
            made |= {name: generated[name] for name in is_custom}
        has_own_sizes = workload.sizes.items() <= workload.given.get("axes", {}).items()
        index_maker = values.IndexMaker(axes, self._totals, device)
        for name, tensor in self._inputs.items():
            how, shape = given.get(name, {}), self._shape(tensor, axes)
            if how.get("type") == "safetensors" and (file := self._file_of(how)):
                if not has_own_sizes:
                    raise ValueError(f"{name} is stored for the workload's own sizes only")
                with safe_open(file, "pt") as stored:
                    made[name] = stored.get_tensor(how["tensor_key"]).to(device)
            elif name not in made:
                made[name] = values.generate(name, tensor, shape, index_maker, varies, how)
        if device.type != "meta" and (broken := self._broken_constraint({**axes, **made})):
            raise ValueError(f"the inputs break the constraint {broken}")
        return tuple(made[name] for name in self._inputs)

    def sizes_in(self, args: Sequence[Any]) -> Sizes:
        """Return the value of each variable axis, as the arguments show it."""
        sizes = dict(self.workloads[0].sizes)
        for (name, tensor), arg in zip(self._inputs.items(), args, strict=True):
            if name in self._axis_of_scalar:
                sizes[self._axis_of_scalar[name]] = arg
            dims = zip(tensor.get("shape") or (), getattr(arg, "shape", ()), strict=False)
            sizes |= {dim: size for dim, size in dims if dim in sizes}
        return sizes

    def destinations(self, sizes: Sizes) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Return the shape and dtype of each output."""
        axes = self._all_axes(sizes)
        return [
            (self._shape(tensor, axes), values.dtype_named(tensor["dtype"]))
            for tensor in self._outputs.values()
        ]

    def accepts(self, workload: Workload, args: Sequence[Any], actual: Any, expected: Any) -> bool:
        """Return whether the benchmark's own tolerance would accept these results."""
        pairs = zip(flatten(actual).values(), flatten(expected).values(), strict=True)
        # flashinfer-bench, whose definitions have tags, wants every element to match.
        usual = {"required_matched_ratio": 1.0} if "tags" in self.source.definition else {}
        given = {k: v for k, v in (workload.given.get("tolerance") or {}).items() if v is not None}
        if "required_match_ratio" in given:
            given["required_matched_ratio"] = given["required_match_ratio"]
        return all(_is_close(as_tensor(a), as_tensor(e), usual | given) for a, e in pairs)


def _is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: Mapping[str, Any]) -> bool:
    """Return whether enough of the elements are within a workload's atol and rtol.

    A result is also rejected if an error is not finite or is over "max_error_cap", or if it is all
    zeros and should not be.
    """
    atol, rtol = tolerance.get("max_atol", 1e-2), tolerance.get("max_rtol", 1e-2)
    compared = wrong = worst = 0.0
    is_zero = should_be_zero = True
    for pair in zip(*(x.reshape(-1).split(_CHUNK) for x in (actual, expected)), strict=True):
        one, other = (x.to(actual.device).float() for x in pair)
        if tolerance.get("allow_negative_inf"):
            is_kept = ~(one.isneginf() & other.isneginf())
            one, other = one[is_kept], other[is_kept]
        if one.numel():
            errors = (one - other).abs().nan_to_num(math.inf, math.inf)
            facts = (
                (errors > atol + rtol * other.abs()).sum(),
                errors.max(),
                one.any(),
                other.any(),
            )
            count, largest, has_values, should_have = torch.stack(
                [x.float() for x in facts]
            ).tolist()
            compared, wrong, worst = compared + one.numel(), wrong + count, max(worst, largest)
            is_zero, should_be_zero = is_zero and not has_values, should_be_zero and not should_have
    if worst == math.inf or worst > tolerance.get("max_error_cap", math.inf):
        return False
    matched = 1 - wrong / max(compared, 1)
    required = tolerance.get("required_matched_ratio", 0.99)
    return (should_be_zero or not is_zero) and matched >= required
