"""Choosing the part of a large call that is stored and judged.

Most ops fall apart along some axes into calls that are independent: the rows and the columns of a
matrix product, the batch of a convolution, every dim of a pointwise op. A part keeps some positions
along such axes: both ends, where tiles are ragged; those of the largest values; a dead channel; and
others that are spread evenly between. The program computed the whole call, so the part shows what
it really did.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .host import magnitudes

# A tensor is known by its index among the inputs, or by its name among the results.
Key = int | str
Shapes = Mapping[Key, tuple[int, ...]]
Axis = dict[Key, int]  # the dim that is this axis, in each tensor that has it

SCORES = "scores"  # attention's largest tensor, which only the reference ever makes
# An axis with at most `_FEW` positions left keeps just its ends and a peak. It is halved again only
# if the tensor is still over `_EXCESS_FOR_FEW` times its limit.
_FEW, _EXCESS_FOR_FEW = 4, 8
_PRODUCT = {"result": "bmn", "out": "bmn", "mat2": "b_n", "batch1": "bm_", "batch2": "b_n"}
# For each op, a letter for each dim of each tensor that is an axis. The letters are aligned with
# the last dims, or with the first if they end in `*`. The name `*` stands for every other tensor.
# A dim marked `_` cannot be cut.
_LETTERS = {
    **{op: {**_PRODUCT, "self": "bm_"} for op in ("mm", "bmm")},
    **{op: {**_PRODUCT, "self": "bmn", "mat1": "m_"} for op in ("addmm", "baddbmm")},
    "embedding": {"weight": "e", "indices": "b*", "result": "e b*"},
    "embedding_dense_backward": {"grad_output": "e", "result": "e"},
    "embedding_backward": {"grad": "e", "result": "e"},
    "nll_loss_backward": {"grad_output": "b", "self": "b_", "target": "b", "result": "b_"},
    "convolution": {"input": "b*", "weight": "c*", "bias": "c", "result": "bc*"},
    "convolution_backward": dict.fromkeys(("input", "weight", "result[0]", "result[1]"), "_c*"),
    **{op: {"*": "ab__"} for op in ("tril", "triu")},
}
_ALONG_DIM = {
    *("_softmax", "_safe_softmax", "_log_softmax", "_softmax_backward_data", "cumsum", "cat"),
    *("_log_softmax_backward_data", "sum", "mean", "amax", "amin", "max", "min", "argmax", "sort"),
    *("argmin", "topk", "var", "var_mean", "std", "logsumexp", "linalg_vector_norm", "any", "all"),
    *("prod", "slice_backward", "select_backward"),
}
_NORMS = ("native_layer_norm", "_fused_rms_norm")
# These results add up all the rows. Without them, the rest of the call can be cut.
SUMS_OVER_ROWS = {f"{norm}_backward": {"result[1]", "result[2]"} for norm in _NORMS}


def _lettered(letters: Mapping[str, str], names: Mapping[Key, str], shapes: Shapes) -> list[Axis]:
    """Return one axis for each letter of a table such as those in `_LETTERS`."""
    axes: dict[str, Axis] = {}
    for key, shape in shapes.items():
        for pattern in letters.get(names[key], letters.get("*", "")).split():
            first = 0 if pattern.endswith("*") else len(shape) - len(pattern)
            for dim, letter in enumerate(pattern.removesuffix("*"), first):
                if letter != "_" and 0 <= dim < len(shape):
                    axes.setdefault(letter, {})[key] = dim
    return list(axes.values())


def _beside(dims: Sequence[int], shapes: Shapes) -> Iterator[Axis]:
    """Yield the axes of an op that works along `dims`, which its results may lack."""
    rank = max(map(len, shapes.values()))
    others = [dim for dim in range(rank) if dim not in [each % rank for each in dims]]
    for position, dim in enumerate(others):
        ranks = {len(others): position, rank: dim}
        if all(len(shape) in ranks for shape in shapes.values() if 0 not in shape):
            yield {key: ranks[len(shape)] for key, shape in shapes.items() if 0 not in shape}


def axes_of(
    stem: str,
    is_pointwise: bool,
    named: Mapping[str, Any],
    names: Mapping[Key, str],
    shapes: Shapes,
) -> list[Axis]:
    """Return the axes along which a call can be cut. `names` has each tensor's argument."""
    rank, first = max(map(len, shapes.values())), next(iter(shapes.values()))
    axes: list[Axis] = []
    if is_pointwise:
        axes = _lettered({"*": "abcdefghijklmnop"[:rank]}, names, shapes)
    elif "convolution" in stem and (named.get("groups") != 1 or named.get("transposed")):
        axes = _lettered({"input": "b*", "result": "b*"}, names, shapes) * ("backward" not in stem)
    elif stem in _LETTERS:
        axes = _lettered(_LETTERS[stem], names, shapes)
    elif stem.startswith("_scaled_dot_product"):
        wide = {key: shape for key, shape in shapes.items() if len(shape) >= 3}
        heads = {shape[1] for key, shape in wide.items() if "attn_" not in names[key]}
        axes = _lettered({"*": "bh*" if len(heads) == 1 else "b*"}, names, wide)
    elif "batch_norm" in stem:
        sized = {
            key: shape for key, shape in shapes.items() if shape[:1] == first[1:2] or shape[1:]
        }
        axes = [{key: min(len(shape) - 1, 1) for key, shape in sized.items()}]
    elif ("pool2d" in stem and rank == 4) or stem.removeprefix("_").startswith("upsample_"):
        axes = _lettered({"*": "bc*"}, names, shapes)
    elif stem in _NORMS or (stem in SUMS_OVER_ROWS and not shapes.keys() & SUMS_OVER_ROWS[stem]):
        rows = {key: shape for key, shape in shapes.items() if names[key] not in ("weight", "bias")}
        axes = list(_beside(range(-len(named["normalized_shape"]), 0), rows))
    elif (
        stem in _ALONG_DIM and (dims := named.get("dim", 0 if stem == "cat" else None)) is not None
    ):
        dims = [dims] if isinstance(dims, int) else dims
        axes = list(_beside(dims, shapes)) if dims and rank else []
    return [_without_broadcast(axis, shapes) for axis in axes if axis]


def _without_broadcast(axis: Axis, shapes: Shapes) -> Axis:
    """Return the axis without the tensors that are broadcast along it."""
    length = max(shapes[key][dim] for key, dim in axis.items())
    return {key: dim for key, dim in axis.items() if shapes[key][dim] == length}


def length_of(axis: Axis, shapes: Shapes) -> int:
    key, dim = next(iter(axis.items()))
    return shapes[key][dim]


def kept_lengths(axes: Sequence[Axis], shapes: Shapes, limits: Mapping[Key, int]) -> list[int]:
    """Return how much to keep of each axis, to bring each tensor within its limit if possible."""
    kept = [length_of(axis, shapes) for axis in axes]
    for key, shape in shapes.items():
        its_axes = [number for number, axis in enumerate(axes) if key in axis]
        cut_dims = {axes[number][key] for number in its_axes}
        uncut = math.prod(size for dim, size in enumerate(shape) if dim not in cut_dims)
        while its_axes:
            longest = max(its_axes, key=kept.__getitem__)
            excess = uncut * math.prod(kept[number] for number in its_axes) / limits[key]
            if kept[longest] == 1 or excess <= (1 if kept[longest] > _FEW else _EXCESS_FOR_FEW):
                break
            kept[longest] = (kept[longest] + 1) // 2
    return kept


def peak_of(bits: np.ndarray) -> tuple[int, ...]:
    """Return the index of the element of floats with the largest magnitude, or of a NaN."""
    order = np.argsort(bits.strides)[::-1]  # going through memory in order is many times quicker
    in_memory = bits.transpose(order)
    # As unsigned integers the most negative float is the largest, and as signed the most positive.
    ends = (x.argmax() for x in (in_memory, in_memory.view(f"i{bits.itemsize}")))
    indices = (np.unravel_index(flat, in_memory.shape) for flat in ends)
    index = max(indices, key=lambda index: int(magnitudes(in_memory[index])))
    return tuple(int(index[position]) for position in np.argsort(order))


def trough_of(vectors: Sequence[np.ndarray]) -> list[int]:
    """Return the position at which one of these vectors of floats falls furthest below its median.

    That is a dead channel, if there is one, such as a batch norm's with no variance.
    """
    scales = [magnitudes(bits) / np.iinfo(bits.dtype).max for bits in vectors]  # logarithmic
    deepest = max(scales, key=lambda scale: np.median(scale) - scale.min(), default=None)
    return [] if deepest is None else [int(deepest.argmin())]


def positions(length: int, kept: int, peaks: Sequence[int]) -> np.ndarray:
    """Return `kept` distinct positions along an axis, in order.

    They include both ends and some of the `peaks`, which are the positions of unusual values.
    """
    ends = [position for step in range(kept // 4) for position in (length - 1 - step, step)]
    spread = np.linspace(0, length - 1, kept - len(ends)).astype(int).tolist()
    chosen = dict.fromkeys([length - 1, *peaks[: kept // 2], 0, *ends, *spread, *range(kept)])
    return np.sort(list(chosen)[:kept])
