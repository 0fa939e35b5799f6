"""A real call: its arguments as a flat list, with a way to get the values of each tensor."""

import dataclasses
import functools
import itertools
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ...inputs.call import Call, GeneratorArg, named_leaves
from ...inputs.layouts import place
from ...model.case import FLOAT8S, FLOATS, INTEGERS, ORDER, STRIDES
from ...model.errors import HarnessError
from ..tracer.harness_capture import host


@dataclass(frozen=True, eq=False)
class CapturedTensor:
    """A tensor argument of a real call.

    Attributes:
        load: Returns its values, or is None if the op does not read them. They may be fewer than
            `shape` has: an expanded dim has one, and a large call keeps only a part.
        low, high: Its smallest and its largest value. Of floats, only the sign of `low` is used.
    """

    shape: tuple[int, ...]
    dtype: str
    layout: str
    load: Callable[[], torch.Tensor] | None
    requires_grad: bool = False
    low: float = -1
    high: float = 1


@dataclass(frozen=True)
class SameTensor:
    """Stands for a tensor that the call passes a second time, by its index among the tensors."""

    index: int


@dataclass(frozen=True)
class Cut:
    """An axis along which a large call falls apart into independent calls, such as a batch.

    Attributes:
        kept: How many positions (indices) along it were stored.
        input_dims: The dim that is this axis, for each input tensor by its index. It is empty for
            an op such as `zeros`, whose argument `size` gives the axis's length.
        result_dims: The same for each result, by its name.
        queries, keys: The stored positions, if the axis is attention's queries, or its keys.
    """

    kept: int
    input_dims: Mapping[int, int]
    result_dims: Mapping[str, int]
    queries: tuple[int, ...] = ()
    keys: tuple[int, ...] = ()

    def length_in(self, shapes: Sequence[Sequence[int]]) -> int:
        """Return its number of positions, given the shapes of the inputs.

        A tensor may have several elements at each position. In grouped-query attention, for
        example, the query has several heads for each head of the key.
        """
        return min(shapes[index][dim] for index, dim in self.input_dims.items())


@dataclass(frozen=True)
class CausalPart:
    """Stands for `is_causal=True` in a part of attention that has only these queries or keys."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class CapturedCall:
    """The arguments of a real call.

    For example, `f([x, y], eps=0.1)` has two `CapturedTensor` leaves and the leaf 0.1, which are
    named `parts[0]`, `parts[1]` and `eps` if the first parameter is `parts`.

    Attributes:
        leaves, names, structure: The arguments as a flattened pytree, and each leaf's name.
        cuts: The axes along which only a part of a large call was stored.
        precision: The lower precisions, such as TF32, that the program had allowed PyTorch to use.
        unjudged: The names of the results that depend on more than the stored part.
        is_summed: Whether it is a reduction over those axes, so that no part can be judged alone.
    """

    leaves: Sequence[Any]
    names: Sequence[str]
    structure: pytree.TreeSpec
    cuts: Sequence[Cut] = ()
    precision: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()
    is_summed: bool = False

    @classmethod
    def of(
        cls, args: Sequence[Any], kwargs: Mapping[str, Any], parameters: Sequence[str]
    ) -> "CapturedCall":
        """Flatten a call. `parameters` names its first positional arguments, and others get a-z."""
        letters = (name for name in string.ascii_lowercase if name not in (*parameters, *kwargs))
        numbered = (f"arg{number}" for number in itertools.count(1))
        positional = list(
            itertools.islice(itertools.chain(parameters, letters, numbered), len(args))
        )

        def name_of(path: pytree.KeyPath) -> str:
            _, argument, *inner = path
            is_keyword = isinstance(argument, pytree.MappingKey)
            keys = (f"[{k.key}]" if isinstance(k, pytree.MappingKey) else str(k) for k in inner)
            return (argument.key if is_keyword else positional[argument.idx]) + "".join(keys)

        paths, structure = named_leaves((tuple(args), dict(kwargs)))
        return cls([leaf for _, leaf in paths], [name_of(path) for path, _ in paths], structure)

    @functools.cached_property
    def tensors(self) -> list[CapturedTensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, CapturedTensor)]

    def stored_part(self) -> "CapturedCall":
        """Return the smaller call whose tensors are just what was stored of this one's."""
        indices, whole = itertools.count(), [tensor.shape for tensor in self.tensors]

        def cut_down(tensor: CapturedTensor) -> CapturedTensor:
            index, shape = next(indices), list(tensor.shape)
            for cut in self.cuts:
                if index in cut.input_dims:
                    dim = cut.input_dims[index]
                    shape[dim] = cut.kept * (shape[dim] // cut.length_in(whole))
            return dataclasses.replace(tensor, shape=tuple(shape), layout="contiguous")

        leaves = [cut_down(x) if isinstance(x, CapturedTensor) else x for x in self.leaves]
        for cut in self.cuts:
            if (cut.queries or cut.keys) and "is_causal" in self.names:
                position = self.names.index("is_causal")
                leaves[position] = leaves[position] and CausalPart(cut.queries, cut.keys)
        shapes = [leaf.shape for leaf in leaves if isinstance(leaf, CapturedTensor)]
        return dataclasses.replace(self, leaves=self.with_result_sizes(leaves, shapes), cuts=())

    def with_result_sizes(
        self, leaves: Sequence[Any], shapes: Sequence[Sequence[int]]
    ) -> list[Any]:
        """Return the leaves for a part whose tensors have these shapes.

        Some ops, such as the gradient of a slice, are told the sizes of their result.
        """
        sizes = {
            f"{argument}[{cut.result_dims.get('result')}]": shapes[index][dim]
            for cut in self.cuts
            for index, dim in cut.input_dims.items()
            for argument in ("input_size", "input_sizes")
        }
        if self.cuts and "HxW" in self.names:  # a group norm is told the size of its batch
            sizes["N"] = shapes[0][0]
        if self.cuts and "bias_sizes[0]" in self.names:  # the channels of `grad_output`
            sizes["bias_sizes[0]"] = shapes[0][1]
        # A layer norm is told the sizes of its input's last dims.
        listed = [name for name in self.names if self.cuts and name.startswith("normalized_shape[")]
        sizes |= {name: shapes[0][dim] for dim, name in enumerate(listed, -len(listed))}
        for cut in self.cuts:
            if not cut.input_dims:
                name = f"size[{cut.result_dims['result']}]"
                sizes[name] = min(leaves[self.names.index(name)], cut.kept)
        return [sizes.get(name, leaf) for name, leaf in zip(self.names, leaves, strict=True)]


class CallWithRepeats(Call):
    """A call that may pass one tensor for several arguments, as `add(x, y, out=x)` does."""

    def bind(
        self, tensors: Sequence[Any], generator: Any = None, device: Any = None
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = [tensors[x.index] if isinstance(x, SameTensor) else x for x in self.leaves]
        return Call(leaves, self.structure).bind(tensors, generator, device)


def _layout_of_strides(strides: Sequence[int]) -> str:
    return STRIDES + ":".join(map(str, strides))


def layout_named(shape: Sequence[int], strides: Sequence[int], is_aligned: bool = True) -> str:
    """Return the name of the layout that these strides make, such as "contiguous".

    A dense tensor is named by the order of its dims, which still applies if its sizes shrink. Any
    other is named by its strides. "offset" is a contiguous tensor whose address is not aligned.
    """
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    wide_dims = [dim for dim in order if shape[dim] > 1]
    step = 1
    for dim in reversed(wide_dims):
        if strides[dim] != step and 0 not in shape:
            return _layout_of_strides(strides)
        step *= shape[dim]
    if wide_dims == sorted(wide_dims) or 0 in shape:
        return "contiguous" if is_aligned else "offset"
    return ORDER + ":".join(map(str, order))


def call_in_memory(
    args: Sequence[Any], kwargs: Mapping[str, Any], parameters: Sequence[str], device: torch.device
) -> CapturedCall:
    """Return a call on the caller's own tensors, which are only ever read.

    A tensor that is not on `device`, such as lengths on the host, is passed on as a plain copy.
    """
    call, index_by_id = CapturedCall.of(args, kwargs, parameters), dict[int, int]()

    def captured(name: str, leaf: Any) -> Any:
        """Return one argument in its captured form, refusing a tensor that cannot be judged."""
        if isinstance(leaf, torch.Generator):
            # This is a placeholder, which `Call.bind` replaces by a generator.
            return GeneratorArg()
        if not isinstance(leaf, torch.Tensor):
            return leaf
        dtype = str(leaf.dtype).removeprefix("torch.")
        is_dense = leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_meta)
        if not is_dense or dtype not in (*FLOATS, *INTEGERS, *FLOAT8S):
            raise HarnessError(f"{name} is not a dense tensor of real numbers, so it is not judged")
        values = leaf.detach()
        if leaf.device != device:
            return values.clone()
        if id(leaf) in index_by_id:
            return SameTensor(index_by_id[id(leaf)])
        index_by_id[id(leaf)] = len(index_by_id)
        layout = layout_named(leaf.shape, leaf.stride(), host.is_aligned(leaf))
        # A named layout chooses the stride of a dim of size 1 itself, but a kernel may read it.
        if layout != "offset" and place(leaf.shape, layout).strides != leaf.stride():
            layout = _layout_of_strides(leaf.stride())
        requires_grad = leaf.requires_grad and torch.is_grad_enabled()
        return CapturedTensor(tuple(leaf.shape), dtype, layout, lambda: values, requires_grad)

    return dataclasses.replace(call, leaves=list(map(captured, call.names, call.leaves)))
