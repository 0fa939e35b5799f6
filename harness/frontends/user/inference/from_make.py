"""A first signature from a `make=` function, by calling it with one size changed at a time.

A signature lists an op's parameters, its named sizes, and each tensor's domain (the values that it
may hold). `make=` is the user's function that builds all the arguments from the sizes.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import torch

from ....inputs.parameters import Choice, Domain, ExampleObject, Parameter, Scalar, TensorParameter
from ....inputs.signature import Signature
from ....inputs.sizes import Dim, Size, Sizes
from ....inputs.structures import StructureCall
from ....model.case import FLOATS
from ....model.errors import HarnessError
from ..example import Example
from ..inputs import Definition, MakerError
from ..made import build, size_parameters
from ..named import with_allowed_sizes
from .guess import differentiable_indices, layout_of
from .order import rises

_USUAL_SIZES = (16, 4, 128, 256)  # tried in turn for the sizes that have no default
# The changes to try in a size. The first that works shows what the size must be a multiple of.
_STEPS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MIN_SAMPLE = 32  # fewer values cannot be told from normal ones
_MORE_SEEDS = (1, 2, 3)

# The flattened arguments that `make=` returned, and its calls of the functions of `harness.inputs`.
Built = tuple[Example, list[StructureCall]]


def signature_from_make(
    definition: Definition, allowed: Mapping[str, Any], dtype: str
) -> Signature:
    """Return a signature with the sizes of `make=`, and dims that follow what it returns.

    `allowed` has the values that `sizes=` lists for each named size.
    """
    sizes, (example, structure_calls) = _first_working_call(definition, allowed, dtype)
    example_sizes = {size.name: size.example for size in sizes}
    normal = _normal_tensors(definition, example, example_sizes, dtype)
    changed: dict[str, tuple[int, Built]] = {}
    steps = {}
    for size in sizes:
        tried = [(1, value) for value in size.allowed if value != size.example]
        if not size.allowed:
            nearby = ((s, size.example + sign * s) for s in _STEPS for sign in (1, -1))
            tried = [(step, value) for step, value in nearby if value > 0]
        for step, value in tried:
            if built := _built_if_accepted(definition, {**example_sizes, size.name: value}, dtype):
                steps[size.name], changed[size.name] = step, (value, built)
                break
    caveats = tuple(
        f"`make=` or the reference of {definition.name} refuses each value of {size.name} near "
        f"{size.example}, so no other is tried. List its values in `sizes=`."
        for size in sizes
        if not size.allowed and size.name not in steps
    )
    sizes = tuple(_with_step(size, steps.get(size.name)) for size in sizes)
    other_dtype = _built_if_accepted(
        definition, example_sizes, "float64" if dtype != "float64" else "float32", run=False
    )
    parameters: list[Parameter] = []
    for index, leaf in enumerate(example.leaves):
        if isinstance(leaf, torch.Tensor):
            built = (example, structure_calls)
            parameters.append(
                _tensor_parameter(
                    index, built, changed, example_sizes, other_dtype, index in normal
                )
            )
        else:
            parameters.append(
                leaf if isinstance(leaf, Choice) else _scalar_parameter(example, index)
            )
    # Each edge case of those calls, such as "offsets:empty", becomes an input distribution.
    edges = tuple(f"{call.name}:{edge}" for call in structure_calls for edge in call.edges)
    tensors = [parameter for parameter in parameters if isinstance(parameter, TensorParameter)]
    dtypes = (tensors[0].dtype,) if all(tensor.dtype for tensor in tensors) else FLOATS
    return Signature(
        definition.name, tuple(parameters), sizes, dtypes, caveats=caveats, extra_values=edges
    )


def _with_step(size: Size, step: int | None) -> Size:
    """Return the size, given the smallest change to it that worked. With none, it is fixed."""
    if size.allowed:
        return size
    if step is None:
        return Size(size.name, size.example, allowed=(size.example,))
    return Size(size.name, size.example, step=math.gcd(step, size.example))


def _first_working_call(
    definition: Definition, allowed: Mapping[str, Any], dtype: str
) -> tuple[tuple[Size, ...], Built]:
    """Return the first sizes with which `make=` works, and what it made with them."""
    errors = []
    for usual in _USUAL_SIZES:
        defaults = size_parameters(definition.make).items()
        sizes = tuple(
            Size(name, usual if default is None else default) for name, default in defaults
        )
        sizes = with_allowed_sizes(Signature(definition.name, (), sizes, ()), allowed).sizes
        try:
            return sizes, build(definition, {size.name: size.example for size in sizes}, dtype)
        except MakerError as error:
            errors.append(error.__cause__)
    raise HarnessError("its `make=` raises") from errors[0]


def _built_if_accepted(
    definition: Definition, sizes: Sizes, dtype: str, run: bool = True
) -> Built | None:
    """Return what `make=` gives for these sizes, or None if it or the reference refuses them.

    The reference is tried only if `run` is set.
    """
    try:
        example, structure_calls = build(definition, sizes, dtype)
    except MakerError:
        return None
    leaves = [
        definition.arguments[x.name][0] if isinstance(x, Choice) else x for x in example.leaves
    ]
    leaves = [x.clone() if torch.is_tensor(x) else x for x in leaves]
    try:
        if run:
            args, kwargs = torch.utils._pytree.tree_unflatten(leaves, example.structure)
            definition.reference(*args, **kwargs)
    except Exception:
        return None
    return example, structure_calls


def _scalar_parameter(example: Example, index: int) -> Parameter:
    """Return the parameter for a non-tensor argument, whose value is whatever `make=` returns."""
    return Scalar(
        example.names[index], ExampleObject(index), example.names[index] in example.positional
    )


def _tensor_parameter(
    index: int,
    built: Built,
    changed: Mapping[str, tuple[int, Built]],
    example_sizes: Sizes,
    in_other_dtype: Built | None,
    is_normal: bool,
) -> TensorParameter:
    """Infer one tensor's dims, dtype and domain from what `make=` builds at several sizes.

    `index` is its place among the arguments, and `built` was made at `example_sizes`.
    `changed` has, for each size, another value of it and what was built with that value.
    `is_normal` says whether the tensor looks like `torch.randn`.
    """
    (example, structure_calls), tensor = built, built[0].leaves[index]
    others = {name: other for name, (_, other) in changed.items()}
    dims = tuple(
        _dim_formula(
            size,
            {n: other.leaves[index].shape[dim] for n, (other, _) in others.items()},
            example_sizes,
        )
        for dim, size in enumerate(tensor.shape)
    )
    domain, total, low = Domain.ANY if is_normal else Domain.MADE, None, 0
    for number, call in enumerate(structure_calls):
        # Two calls may give equal values by chance, but hardly at all the sizes that were tried.
        builds = (built, *others.values())
        # A call that gives offsets, counts or lengths has `lengths`: (domain, values, total).
        if call.lengths and all(_is_made_by(each, index, number) for each in builds):
            totals = {
                n: (calls[number].lengths or call.lengths)[2] for n, (_, calls) in others.items()
            }
            domain, total = call.lengths[0], _dim_formula(call.lengths[2], totals, example_sizes)
            low = int("empty" not in call.edges)
    has_case_dtype = _follows_dtype(index, example, in_other_dtype)
    return TensorParameter(
        example.names[index],
        dims,
        "" if has_case_dtype else str(tensor.dtype).removeprefix("torch."),
        domain if index in example.input_indices else Domain.STATE,
        total=total,
        low=low,
        is_differentiable=index in differentiable_indices(example),
        layout=layout_of(tensor),
        stored_at=index,
    )


def _is_made_by(built: Built, index: int, number: int) -> bool:
    """Return whether the argument at `index` holds the lengths from the numbered structure call."""
    example, calls = built
    lengths = calls[number].lengths if number < len(calls) else None
    tensor = example.leaves[index]
    return lengths is not None and tensor.dim() == 1 and tensor.tolist() == lengths[1]


def _follows_dtype(index: int, example: Example, in_other_dtype: Built | None) -> bool:
    """Return whether a tensor's dtype changes with the `dtype` that is passed to `make=`.

    If no tensor's does, or this one is a module's state, return whether it has the dtype of the
    first float tensor.
    """
    dtypes = [example.leaves[i].dtype for i in example.tensor_indices]
    other = in_other_dtype[0].leaves if in_other_dtype else example.leaves
    followers = [
        i
        for i, dtype in zip(example.tensor_indices, dtypes, strict=True)
        if other[i].dtype != dtype
    ]
    if followers and index in example.input_indices:
        return index in followers
    first = next((dtype for dtype in dtypes if str(dtype).removeprefix("torch.") in FLOATS), None)
    return example.leaves[index].dtype == first


def _dim_formula(value: int, after_change: Mapping[str, int], example_sizes: Sizes) -> Dim:
    """Return a formula for a dim, such as `2*H*D+1`, that equals `value` at `example_sizes`.

    `after_change` has the dim's value after each named size alone was changed. The formula uses the
    sizes that made a difference. If their product is above `value`, it is just that product.
    """
    names = tuple(name for name, other in after_change.items() if other != value)
    product = math.prod(example_sizes[name] for name in names)
    if not names or not product:
        return Dim((), value)
    return Dim(names, *divmod(value, product)) if value >= product else Dim(names)


def _normal_tensors(definition: Definition, example: Example, sizes: Sizes, dtype: str) -> set[int]:
    """Return the indices of the arguments that look like `torch.randn`.

    A tensor with too few values to tell, such as a bias, is made again with other seeds.
    """
    samples = {index: example.leaves[index] for index in example.tensor_indices}
    small = [i for i, x in samples.items() if x.is_floating_point() and 0 < x.numel() < _MIN_SAMPLE]
    if small:
        with contextlib.suppress(MakerError):
            again = [build(definition, sizes, dtype, seed=seed)[0] for seed in _MORE_SEEDS]
            builds = [example, *(other for other in again if other.names == example.names)]
            for index in small:
                tensors = [each.leaves[index] for each in builds]
                if all(tensor.shape == tensors[0].shape for tensor in tensors):
                    samples[index] = torch.stack(tensors)
    return {index for index, sample in samples.items() if _is_standard_normal(sample)}


def _is_standard_normal(tensor: torch.Tensor) -> bool:
    """Return whether a tensor looks like `torch.randn`, so that other values will do as well."""
    if not tensor.is_floating_point() or tensor.itemsize == 1 or tensor.numel() < _MIN_SAMPLE:
        return False
    values: Any = tensor.detach().double()
    is_symmetric = tensor.dim() > 1 and torch.equal(values, values.mT)
    has_pattern = (
        is_symmetric
        or not values.min() < 0 < values.max()
        or rises(values)
        or rises(-values)
        or len(values.unique()) < 0.5 * min(values.numel(), 256)
        or (values == 0).sum() > 1
    )
    noise = 4 / math.sqrt(values.numel())
    return not has_pattern and abs(values.mean()) < noise and abs(values.std() - 1) < noise
