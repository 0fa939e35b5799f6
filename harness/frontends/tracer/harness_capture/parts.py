"""Choosing the part of a large call that is stored and judged.

Most ops fall apart along some axes into calls that are independent: the rows and the columns of a
matrix product, the batch of a convolution, every dim of a pointwise op. A part keeps some positions
(indices) along such axes: both ends, where tiles are partial; those of the largest values; a dead
channel, whose scale is far below the others'; and more that are spread evenly between. The program
computed the whole call, so the part shows what it really did.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .host import magnitudes
from .reductions import ELEMENTWISE_LOSSES, NLL_LOSSES

# A tensor is known by its index among the inputs, or by its name among the results.
Key = int | str
Shapes = Mapping[Key, tuple[int, ...]]
Axis = dict[Key, int]  # the dim that is this axis, in each tensor that has it

SCORES = "scores"  # attention's largest tensor, which only the reference ever makes
SEQUENCES = {2: "queries", 3: "keys"}  # by their dim in the scores
# An axis with at most `_FEW` positions left keeps just its ends and its largest value. It is
# halved again only if the tensor is still over `_EXCESS_FOR_FEW` times its limit.
_FEW, _EXCESS_FOR_FEW = 4, 8
_ALL_DIMS = "abcdefghijklmnop"
_NO_REDUCTION = 0  # the value of a loss's `reduction`
_PRODUCT = {"result": "bmn", "out": "bmn", "mat2": "b_n", "batch1": "bm_", "batch2": "b_n"}
# For each op, a letter for each dim of each tensor that is an axis. The letters are aligned with
# the last dims, or with the first if they end in `*`. The name `*` stands for every other tensor.
# A dim marked `_` cannot be cut. A space separates two patterns that both apply. For example, "bm_"
# and "b_n" for the inputs of `bmm` give a batch axis, a row axis and a column axis.
_LETTERS = {
    **{op: {**_PRODUCT, "self": "bm_"} for op in ("mm", "bmm")},
    **{op: {**_PRODUCT, "self": "bmn", "mat1": "m_"} for op in ("addmm", "baddbmm")},
    "embedding": {"weight": "e", "indices": "b*", "result": "e b*"},
    "embedding_dense_backward": {"grad_output": "e", "result": "e"},
    "embedding_backward": {"grad": "e", "result": "e"},
    "nll_loss_backward": {"grad_output": "b", "self": "b_", "target": "b", "result": "b_"},
    "native_group_norm": dict.fromkeys(("input", "result[0]", "result[1]", "result[2]"), "b*"),
    "convolution": {"input": "b*", "weight": "c*", "bias": "c", "result": "bc*"},
    **{op: {"*": "ab__"} for op in ("tril", "triu")},
}
_ALONG_DIM = {
    *("_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data", "cumsum", "cat"),
    *("_log_softmax_backward_data", "sum", "mean", "amax", "amin", "max", "min", "argmax", "sort"),
    *("argmin", "topk", "var", "var_mean", "std", "logsumexp", "linalg_vector_norm", "any", "all"),
    *("prod", "slice_backward", "select_backward", "flip", "roll", "cumprod", "nansum", "stack"),
    *("glu", "glu_backward", "kthvalue", "median", "cummax", "cummin", "logcumsumexp"),
    *("aminmax", "std_mean"),
}
# These also work along one dim, with an `index` that is a vector, or a tensor of the same rank.
_ALONG_DIM_BY_VECTOR = {"index_select", "index_add", "index_copy", "index_fill"}
_ALONG_DIM_BY_TENSOR = {"gather", "scatter", "scatter_add"}
_INDEXING = ("index", "index_put", "_index_put_impl")
_PADDING = re.compile(r"pad$|(constant|reflection|replication)_pad")
_FILLS = ("zeros", "ones", "full")  # with their `new_` forms, these make a tensor of one value
_NORMS = ("native_layer_norm", "_fused_rms_norm")
# A backward op first returns the gradient of its input or query. The others are those of its weight
# and bias, or of attention's key and value.
_FIRST_GRADIENT, _OTHER_GRADIENTS = {"result[0]"}, {"result[1]", "result[2]"}


def results_to_leave_out(base_name: str) -> list[set[str]]:
    """Return the sets of results without which a backward op can be cut along more axes.

    The gradient of a weight adds up the whole batch, for example, and that of the input does not.
    """
    forward = base_name.removesuffix("_backward")
    can_be_split = forward in ("convolution", *_NORMS) or is_attention(forward)
    return [_OTHER_GRADIENTS, _FIRST_GRADIENT] if can_be_split and forward != base_name else []


def is_attention(base_name: str) -> bool:
    return base_name.startswith("_scaled_dot_product")


def _axes_from_letters(
    letters: Mapping[str, str], names: Mapping[Key, str], shapes: Shapes
) -> list[Axis]:
    """Return one axis for each letter of a table such as those in `_LETTERS`."""
    axes: dict[str, Axis] = {}
    for key, shape in shapes.items():
        for pattern in letters.get(names[key], letters.get("*", "")).split():
            first = 0 if pattern.endswith("*") else len(shape) - len(pattern)
            for dim, letter in enumerate(pattern.removesuffix("*"), first):
                if letter != "_" and 0 <= dim < len(shape):
                    axes.setdefault(letter, {})[key] = dim
    return list(axes.values())


def _axes_other_than(dims: Sequence[int], shapes: Shapes) -> Iterator[Axis]:
    """Yield the axes of an op that works along `dims`, which its results may lack."""
    rank = max(map(len, shapes.values()))
    others = [dim for dim in range(rank) if dim not in [each % rank for each in dims]]
    for position, dim in enumerate(others):
        # The axis's dim in a tensor depends on its rank, since a result may have lost `dims`.
        dim_by_rank = {len(others): position, rank: dim}
        if all(len(shape) in dim_by_rank for shape in shapes.values() if 0 not in shape):
            yield {key: dim_by_rank[len(shape)] for key, shape in shapes.items() if 0 not in shape}


def _axes_of_op_along_dims(
    base_name: str, named: Mapping[str, Any], names: Mapping[Key, str], shapes: Shapes
) -> list[Axis]:
    """Return the axes of an op whose argument `dim`, or `dims`, says what it works along."""
    dims = named.get("dim", named.get("dims"))
    dims = [dims] if isinstance(dims, int) else dims
    if base_name in _ALONG_DIM_BY_VECTOR:
        shapes = {
            key: shape for key, shape in shapes.items() if names[key] not in ("index", "value")
        }
    axes = list(_axes_other_than(dims, shapes)) if dims and any(shapes.values()) else []
    if base_name in _ALONG_DIM_BY_TENSOR:
        # The index may be smaller than the input, and is not broadcast, so the sizes must be equal.
        return [axis for axis in axes if len({shapes[k][dim] for k, dim in axis.items()}) == 1]
    return axes


def _attention_axes(
    is_backward: bool, cuts_sequences: bool, names: Mapping[Key, str], shapes: Shapes
) -> list[Axis]:
    """Return attention's batch and heads and, if `cuts_sequences`, its queries or its keys.

    A backward pass is given the logsumexp, so each query's and each key's gradient stands alone.
    It is cut along the keys if the query's gradient is left out of `shapes`, and along the queries
    if the other gradients are.
    """
    masks = {key for key in shapes if names[key].startswith("attn_")}
    with_heads = [key for key, shape in shapes.items() if len(shape) >= 3 and 0 not in shape]
    axes = [{key: dim for key in with_heads if shapes[key][dim] > 1} for dim in (0, 1)]
    of_keys = {"key", "value", *(_OTHER_GRADIENTS if is_backward else ())}
    # Heads that share a key are cut together, which cannot be done if all of them share one.
    axes = [axis for axis in axes if any(names[key] == "key" for key in axis)]
    if cuts_sequences and is_backward and not shapes.keys() & _FIRST_GRADIENT:
        axes.append({key: 2 for key in with_heads if names[key] in of_keys} | {SCORES: 3})
        axes[-1] |= {key: len(shapes[key]) - 1 for key in masks if shapes[key][-1] > 1}
    elif cuts_sequences and not (is_backward and shapes.keys() & _OTHER_GRADIENTS):
        axes.append(
            {key: 2 for key in with_heads if names[key] not in of_keys and key not in masks}
        )
        axes[-1] |= {key: len(shapes[key]) - 2 for key in masks if shapes[key][-2] > 1}
    return axes


def _convolution_backward_axes(
    named: Mapping[str, Any], names: Mapping[Key, str], shapes: Shapes
) -> list[Axis]:
    """Return the axes of a convolution's backward op, given the gradients that are in `shapes`.

    The batch (b) needs the weight's and the bias's gradients left out, and the output channels (o)
    the input's. Channels, also the input's (c), are cut only with one group and no transposition.
    """
    letters = {}
    if not shapes.keys() & _OTHER_GRADIENTS:
        letters = dict.fromkeys(("grad_output", "input", "result[0]"), "b*")
    if named["groups"] == 1 and not named["transposed"]:
        for name in ("input", "weight", "result[0]", "result[1]"):
            letters[name] = f"{letters.get(name, '')} _c*"
        if not shapes.keys() & _FIRST_GRADIENT:
            letters |= {"grad_output": "_o*", "weight": "oc*", "result[1]": "oc*", "result[2]": "o"}
    return _axes_from_letters(letters, names, shapes)


def _norm_axes(
    is_backward: bool, normalized_dims: int, names: Mapping[Key, str], shapes: Shapes
) -> list[Axis]:
    """Return the rows of a layer norm or an RMS norm or, for the weight's gradient, its columns.

    A backward pass is given each row's statistics, so a column of the weight's or the bias's
    gradient depends on no other column. The input's gradient depends on all of them.
    """
    if not (is_backward and shapes.keys() & _OTHER_GRADIENTS):
        rows = {key: shape for key, shape in shapes.items() if names[key] not in ("weight", "bias")}
        return list(_axes_other_than(range(-normalized_dims, 0), rows))
    if shapes.keys() & _FIRST_GRADIENT:
        return []
    return _axes_from_letters({"*": _ALL_DIMS[:normalized_dims]}, names, shapes)


def _indexed_dim_count(indices: Sequence[torch.Tensor | None]) -> int:
    """Return how many leading dims `indices` covers. A mask covers as many dims as it has."""
    masks = (torch.bool, torch.uint8)
    return sum(x.dim() if x is not None and x.dtype in masks else 1 for x in indices)


def axes_of_inputs(base_name: str, names: Mapping[Key, str], shapes: Shapes) -> list[Axis]:
    """Return the axes along which to sample the inputs of a reduction to one number.

    The sample is still a valid call, though it has another result.
    """
    letters = {"self": "b_hw*", "target": "bhw*"} if base_name in NLL_LOSSES else {"*": _ALL_DIMS}
    inputs: Shapes = {key: shape for key, shape in shapes.items() if isinstance(key, int)}
    return [_without_broadcast(axis, shapes) for axis in _axes_from_letters(letters, names, inputs)]


def axes_of(
    base_name: str,
    is_pointwise: bool,
    named: Mapping[str, Any],
    names: Mapping[Key, str],
    shapes: Shapes,
    cuts_sequences: bool = False,
) -> list[Axis]:
    """Return the axes along which a call can be cut. An op that has no rule here has none.

    Parameters:
        base_name: The op's name with no namespace, overload or in-place `_`, such as "addmm".
        named: The call's arguments by name, with the defaults of those that it leaves out.
        names: For each tensor, the name of its argument or result.
        shapes: The shapes of the inputs, and of the results that are to be judged.
        cuts_sequences: Whether attention may also be cut along its queries or keys.
    """
    if is_attention(base_name):
        return _attention_axes("backward" in base_name, cuts_sequences, names, shapes)
    if base_name.removeprefix("new_") in _FILLS:  # the shape of `self` has no bearing on the result
        return _axes_from_letters({"result": _ALL_DIMS, "self": _ALL_DIMS.upper()}, names, shapes)
    rank, first_shape = max(map(len, shapes.values())), next(iter(shapes.values()))
    is_upsample = base_name.removeprefix("_").startswith("upsample_")
    axes: list[Axis] = []
    # A loss's gradient is divided by the whole call's size, unless the loss is not reduced.
    is_elementwise_loss = base_name.removesuffix("_backward") in ELEMENTWISE_LOSSES
    if is_pointwise or (is_elementwise_loss and named.get("reduction") == _NO_REDUCTION):
        axes = _axes_from_letters({"*": _ALL_DIMS}, names, shapes)
    elif base_name == "convolution_backward":
        axes = _convolution_backward_axes(named, names, shapes)
    elif "convolution" in base_name and (named.get("groups") != 1 or named.get("transposed")):
        if "backward" not in base_name:  # a grouped or transposed one is cut only along its batch
            axes = _axes_from_letters({"input": "b*", "result": "b*"}, names, shapes)
    elif base_name in _LETTERS:
        axes = _axes_from_letters(_LETTERS[base_name], names, shapes)
    elif "batch_norm" in base_name:  # the channels are dim 1 of an image, and dim 0 of a vector
        with_channels = {
            key: shape
            for key, shape in shapes.items()
            if shape[:1] == first_shape[1:2] or shape[1:]
        }
        axes = [{key: min(len(shape) - 1, 1) for key, shape in with_channels.items()}]
    elif ("pool2d" in base_name and rank == 4) or is_upsample:
        axes = _axes_from_letters({"*": "bc*"}, names, shapes)
    elif base_name.removesuffix("_backward") in _NORMS:
        axes = _norm_axes("backward" in base_name, len(named["normalized_shape"]), names, shapes)
    elif base_name in _INDEXING and _indexed_dim_count(named["indices"]) < len(first_shape):
        # The last dim is not indexed.
        axes = _axes_from_letters(
            dict.fromkeys(("self", "values", "result", "out"), "e"), names, shapes
        )
    elif _PADDING.match(base_name):  # it has two widths for each dim, from the last one backwards
        widths = named.get("pad", named.get("padding", ()))
        padded = [-1 - index // 2 for index, width in enumerate(widths) if width]
        axes = list(_axes_other_than(padded, shapes))
    elif base_name in _ALONG_DIM | _ALONG_DIM_BY_VECTOR | _ALONG_DIM_BY_TENSOR:
        axes = _axes_of_op_along_dims(base_name, named, names, shapes)
    axes = [_without_broadcast(axis, shapes) for axis in axes if axis]
    return [axis for axis in axes if any(isinstance(key, int) for key in axis)]  # in some input


def _without_broadcast(axis: Axis, shapes: Shapes) -> Axis:
    """Return the axis without the tensors that are broadcast along it."""
    length = max(shapes[key][dim] for key, dim in axis.items())
    return {key: dim for key, dim in axis.items() if shapes[key][dim] == length}


def length_of(axis: Axis, shapes: Shapes) -> int:
    """Return the number of positions along an axis.

    A tensor may have several elements at each position. In grouped-query attention, for example,
    the query has several heads for each head of the key.
    """
    return min(shapes[key][dim] for key, dim in axis.items())


def kept_lengths(
    axes: Sequence[Axis], shapes: Shapes, limits: Mapping[Key, int], most_elements: int
) -> list[int]:
    """Return how much to keep of each axis, to bring each tensor within its limit if possible.

    For each tensor in turn, its longest axis is halved until the tensor fits. A tensor may exceed
    its limit to keep a few positions, but only up to `most_elements`.
    """
    kept = [length_of(axis, shapes) for axis in axes]
    for key, shape in shapes.items():
        its_axes = [number for number, axis in enumerate(axes) if key in axis]
        uncut = math.prod(shape) / math.prod(length_of(axes[n], shapes) or 1 for n in its_axes)
        while its_axes:
            longest = max(its_axes, key=kept.__getitem__)
            size = uncut * math.prod(kept[number] for number in its_axes)
            limit = limits[key]
            if kept[longest] <= _FEW and key != SCORES:  # each score takes many steps to judge
                limit = max(limit, min(limit * _EXCESS_FOR_FEW, most_elements))
            if kept[longest] == 1 or size <= limit:
                break
            kept[longest] = (kept[longest] + 1) // 2
    return kept


def index_of_largest(bits: np.ndarray) -> tuple[int, ...]:
    """Return the index of the element of floats with the largest magnitude, or of a NaN.

    `bits` holds the floats as unsigned integers.
    """
    order = np.argsort(bits.strides)[::-1]  # going through memory in order is many times quicker
    in_memory = bits.transpose(order)
    # As unsigned integers the most negative float is the largest, and as signed the most positive.
    ends = (x.argmax() for x in (in_memory, in_memory.view(f"i{bits.itemsize}")))
    indices = (np.unravel_index(flat, in_memory.shape) for flat in ends)
    index = max(indices, key=lambda index: int(magnitudes(in_memory[index])))
    return tuple(int(index[position]) for position in np.argsort(order))


def dead_channel_in(vectors: Sequence[np.ndarray]) -> list[int]:
    """Return the position at which one of these vectors of floats falls furthest below its median.

    That is a dead channel, if there is one, such as a batch norm's with no variance.
    """
    # The bits of a float grow about as the logarithm of its magnitude does.
    scales = [magnitudes(bits) / np.iinfo(bits.dtype).max for bits in vectors]
    deepest = max(scales, key=lambda scale: np.median(scale) - scale.min(), default=None)
    return [] if deepest is None else [int(deepest.argmin())]


def positions(length: int, kept: int, unusual: Sequence[int]) -> np.ndarray:
    """Return `kept` distinct positions along an axis, in order.

    They are taken in this order: the last one, those of `unusual` values (up to half of `kept`),
    the first one, more at both ends, and then some that are spread evenly.
    """
    is_chosen, missing = np.zeros(length, bool), kept
    steps = np.arange(kept // 4)
    ends = np.stack([length - 1 - steps, steps], 1).ravel()
    spread = np.linspace(0, length - 1, kept - len(ends)).astype(int)
    firsts = np.array([*dict.fromkeys([length - 1, *unusual[: kept // 2], 0])])
    for candidates in (firsts, ends, spread, np.arange(kept)):
        new = candidates[~is_chosen[candidates]][:missing]
        is_chosen[new], missing = True, missing - len(new)
    return np.flatnonzero(is_chosen)
