"""Seeing what the reference does with each tensor of an example, above all with its integers.

Integers that only take part in arithmetic may hold any value. Those that decide what is read or
written, as lengths and indices do, must follow a rule, or else no kernel takes the call.
"""

import collections
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ....judging.contract import watching_changes
from ....judging.oracles.trace import QuietMode


class Use(enum.Flag):
    """What is done with a tensor's values, or with integers that are computed from them."""

    ARITHMETIC = 0
    READ_ON_HOST = enum.auto()  # they are read into Python, as by `tolist()` or a slice's bounds
    POSITION_TEST = enum.auto()  # they are compared with positions, as in `arange(n) < lengths`
    EQUALITY_TEST = enum.auto()  # they are tested for equality, as in `ids == expert`
    PADDING_TEST = enum.auto()  # they are compared with 0 or -1, as a test for padding does
    READ_INDEX = enum.auto()  # they index elements that are read, or added to
    WRITE_INDEX = enum.auto()  # they index elements that are overwritten
    AMOUNT = enum.auto()  # they say how often to repeat, or how far to shift
    PACKED_BITS = enum.auto()  # they are shifted or masked
    CLASS_LABEL = enum.auto()  # they are the target of a loss
    SEARCHED = enum.auto()  # a binary search runs over them; this is noted for floats too


# The uses in which the values decide what is read or written, and are not just computed with.
ADDRESSING_USES = (
    Use.READ_ON_HOST
    | Use.POSITION_TEST
    | Use.EQUALITY_TEST
    | Use.READ_INDEX
    | Use.WRITE_INDEX
    | Use.AMOUNT
)
# The uses that are typical of sequence lengths.
LENGTH_USES = Use.READ_ON_HOST | Use.POSITION_TEST

_ORDER_OPS = ("lt", "le", "gt", "ge", "searchsorted", "bucketize")
_INDEX_ARGUMENTS = ("index", "indices", "target")
_WRITE_OPS = ("index_put", "_index_put_impl", "index_copy", "scatter")


class _Tracker(QuietMode):
    """Follows which of the example's tensors each tensor was computed from."""

    def __init__(self, leaves: Sequence[Any]) -> None:
        super().__init__()
        self.uses: dict[int, Use] = collections.defaultdict(lambda: Use.ARITHMETIC)
        self._sources = {id(x): {i} for i, x in enumerate(leaves) if torch.is_tensor(x)}
        self._kept = list(leaves)  # so that no id is used twice

    def sources_of(self, tree: Any) -> set[int]:
        """Return the indices of the example's arguments from which these tensors were computed."""
        return set().union(*(self._sources.get(id(x), ()) for x in pytree.tree_leaves(tree)))

    def note(self, tensors: Any, use: Use) -> None:
        """Record a use of the integer tensors among these."""
        tensors = filter(torch.is_tensor, pytree.tree_leaves(tensors))
        for index in self.sources_of([x for x in tensors if not x.is_floating_point()]):
            self.uses[index] |= use

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an op, note how it uses the tracked inputs, and mark its results as derived."""
        kwargs = kwargs or {}
        named = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        self._note_op(func.overloadpacket.__name__.rstrip("_"), args, named)
        result = func(*args, **kwargs)
        is_shape_only = func.overloadpacket.__name__.endswith("_like") or "new_" in func.__name__
        if sources := set() if is_shape_only else self.sources_of((args, kwargs)):
            for tensor in filter(torch.is_tensor, pytree.tree_leaves(result)):
                self._sources[id(tensor)] = sources
                self._kept.append(tensor)
        return result

    def _note_op(self, name: str, args: Sequence[Any], named: dict[str, Any]) -> None:
        """Note which operands an op uses as indices, amounts, bits, comparands or host values."""
        if name == "_local_scalar_dense":
            self.note(args, Use.READ_ON_HOST)
        elif name in (*_ORDER_OPS, "eq", "ne"):
            self._note_comparison(name, args[:2])
        elif name == "repeat_interleave":
            self.note(named.get("repeats"), Use.AMOUNT)
        elif name == "bincount":
            self.note(args[0], Use.READ_INDEX)
        elif "shift" in name:
            self.note(args[0], Use.PACKED_BITS)
            self.note(args[1], Use.AMOUNT)
        elif name in ("bitwise_and", "__and"):
            self.note(
                [x for x in args if torch.is_tensor(x) and x.dtype != torch.bool], Use.PACKED_BITS
            )
        self.note(named.get("target"), Use.CLASS_LABEL)
        for index in self.sources_of([named.get("sorted_sequence"), named.get("boundaries")]):
            self.uses[index] |= Use.SEARCHED
        adds = named.get("accumulate") or named.get("reduce")
        for indices in pytree.tree_leaves([named.get(argument) for argument in _INDEX_ARGUMENTS]):
            if torch.is_tensor(indices) and indices.dtype != torch.bool:
                self.note(
                    indices, Use.WRITE_INDEX if name in _WRITE_OPS and not adds else Use.READ_INDEX
                )

    def _note_comparison(self, name: str, operands: Sequence[Any]) -> None:
        """Note a comparison as a test for padding, a test for equality, or one with positions."""
        if any(type(operand) is int and operand in (0, -1) for operand in operands):
            self.note(operands, Use.PADDING_TEST)
        # A tensor that comes from no argument, such as an `arange`, is taken to hold positions.
        has_positions = any(torch.is_tensor(x) and not self.sources_of(x) for x in operands)
        if name in ("eq", "ne") and (has_positions or type(operands[1]) is int):
            self.note(operands, Use.EQUALITY_TEST)
        elif has_positions:
            self.note(operands, Use.POSITION_TEST)


class _HostReads(TorchFunctionMode):
    """Records the reads into Python that dispatch no op."""

    def __init__(self, tracker: _Tracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy):
            self._tracker.note(args, Use.READ_ON_HOST)
        return func(*args, **(kwargs or {}))


def uses_of(
    run: Callable[[list[Any]], Any], leaves: Sequence[Any], indices: Iterable[int]
) -> dict[int, Use]:
    """Call the reference through `run`, and return the uses of the leaves at `indices`.

    `leaves` are the example's flattened arguments. If the reference changes any of them in place,
    each one that is read on the host also counts as a `WRITE_INDEX`.
    """
    copies = [leaf.detach().clone() if torch.is_tensor(leaf) else leaf for leaf in leaves]
    tensors = list(filter(torch.is_tensor, copies))
    with watching_changes(tensors) as changed, _Tracker(copies) as tracker, _HostReads(tracker):
        run(copies)
    uses = {index: tracker.uses[index] for index in indices}
    if not changed:
        return uses
    # Integers that are read into Python cannot be followed, so they may say where to write.
    return {i: use | Use.WRITE_INDEX if Use.READ_ON_HOST in use else use for i, use in uses.items()}
