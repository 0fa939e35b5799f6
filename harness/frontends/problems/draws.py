"""Watching a problem's generator, to learn which of its tensors may be given other values.

A problem is a benchmark exercise, and its generator is its own code for making inputs. Its domain
is the inputs that a solution must handle. A "draw" is the result of an op such as `randn`. The
reference's draws are watched too, to learn whether its results are random.
"""

import math
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from ...judging.oracles.steps import UNWRITTEN
from ...judging.oracles.trace import QuietMode

_DRAWS = {"randn", "rand", "randn_like", "rand_like", "normal", "uniform"}
_KEEP_A_DRAW = {"mul", "div", "_to_copy", "clone", "_unsafe_view"}  # ops that only scale or copy
_MAX_OPS_ON_META = 300
_SCALABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def _key(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _keys_in(tree: Any) -> list[StorageWeakRef]:
    return [_key(x) for x in tree_leaves(tree) if torch.is_tensor(x) and x.layout == torch.strided]


class TooLargeError(Exception):
    def __init__(self, elements: int) -> None:
        super().__init__(f"it makes {elements:,} elements, which needs a GPU")
        self.elements = elements


class DrawTracker(QuietMode):
    """Follows each random draw through a generator.

    A tensor is *free* if it is a draw, perhaps scaled or cast, and no other tensor was computed
    from it. Only such a tensor can be rescaled without leaving the problem's domain: probabilities,
    or activations that belong to a saved mean, cannot.

    Parameters:
        on_meta: Whether each new tensor goes to the meta device, whichever the generator names.
        most_elements: A larger new tensor raises TooLargeError.
    """

    def __init__(self, on_meta: bool, most_elements: float) -> None:
        super().__init__()
        self._on_meta, self._most_elements = on_meta, most_elements
        self._ops_on_meta = 0
        self._draw_of: dict[StorageWeakRef, object] = {}  # a bare object stands for each draw
        self._used: set[object] = set()  # the draws from which another tensor was computed
        # The storages that an op such as `empty` has made, and that nothing has written since.
        self._unwritten: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an op, and track which tensors hold random draws and which draws have been used."""
        kwargs = dict(kwargs or {})
        self._ops_on_meta += self._on_meta
        if self._ops_on_meta > _MAX_OPS_ON_META:
            raise NotImplementedError("a long loop is quicker with real tensors")
        if "device" in kwargs:  # it makes a new tensor, whose shape is its first list of integers
            kwargs["device"] = torch.device("meta") if self._on_meta else kwargs["device"]
            shapes = (x for x in args if type(x) is list and all(type(n) is int for n in x))
            if (elements := math.prod(next(shapes, ()))) > self._most_elements:
                raise TooLargeError(elements)
        result = func(*args, **kwargs)
        if func.is_view:
            return result
        name = func.overloadpacket.__name__.removesuffix("_")
        operands, results = _keys_in((args, kwargs)), _keys_in(result)
        draws = [self._draw_of[key] for key in operands if key in self._draw_of]
        draw = None
        if name in _DRAWS:
            draw = object()
        elif name in _KEEP_A_DRAW and len(operands) == len(draws) == 1:
            draw = draws[0]
        elif not name.endswith("_like") and not name.startswith("new_"):
            self._used.update(draws)
        for key in results:
            self._draw_of.pop(key, None)
            if draw is not None:
                self._draw_of[key] = draw
            (self._unwritten.add if name in UNWRITTEN else self._unwritten.discard)(key)
        return result

    def free_among(self, tensors: list[torch.Tensor]) -> list[int]:
        """Return the indices of the tensors that are free, and so may be rescaled."""
        draws = [self._draw_of.get(_key(tensor)) for tensor in tensors]
        return [
            index
            for index, (tensor, draw) in enumerate(zip(tensors, draws, strict=True))
            if draw and draw not in self._used and draws.count(draw) == 1
            if tensor.dtype in _SCALABLE
        ]

    def unwritten_among(self, tensors: list[torch.Tensor]) -> list[int]:
        """Return the indices of the tensors that were only allocated, as buffers for results."""
        return [index for index, tensor in enumerate(tensors) if _key(tensor) in self._unwritten]


class InitialWeightsTracker(QuietMode):
    """Finds out whether a reference's only draws are initial weights that it never uses.

    Some references build an `nn.Linear` in each call, and replace its random weights by inputs.
    They advance the random generator, although their results are not random.
    """

    def __init__(self) -> None:
        super().__init__()
        self._weights: set[StorageWeakRef] = set()
        self._uses_a_draw = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        reads_weights = not self._weights.isdisjoint(_keys_in((args, kwargs)))
        if name in ("uniform_", "normal_") or (name == "_to_copy" and reads_weights):
            self._weights.update(_keys_in(result))  # as `nn.init` and `Module.to` make them
        elif not func.is_view:
            self._uses_a_draw |= reads_weights or torch.Tag.nondeterministic_seeded in func.tags
        return result

    def drew_only_unused_weights(self, results: Any) -> bool:
        """Return the answer for the call that was watched, given its results."""
        is_used = self._uses_a_draw or not self._weights.isdisjoint(_keys_in(results))
        return bool(self._weights) and not is_used
