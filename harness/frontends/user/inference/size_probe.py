"""Asking the reference whether it takes the example with other sizes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from ....inputs.domains import resized
from ....inputs.parameters import Choice
from ....model.errors import HarnessError
from ..example import Example

# The index of a leaf and one of its dims. With None as the dim, the leaf is itself an integer.
Axis = tuple[int, int | None]

_MAX_CPU_ELEMENTS = 2**20  # a larger example is tried on the meta device first


class SizeProbe:
    """Calls the reference on resized copies of the example, and remembers the answers."""

    def __init__(
        self,
        example: Example,
        reference: Callable[..., Any],
        arguments: Mapping[str, Sequence[Any]],
    ) -> None:
        """Raise HarnessError if the reference does not take the example as it is."""
        self._example, self._reference = example, reference
        self._leaves = [
            arguments[leaf.name][0] if isinstance(leaf, Choice) else leaf for leaf in example.leaves
        ]
        self._answers: dict[frozenset[tuple[Axis, int]], bool] = {}
        elements = sum(example.leaves[index].numel() for index in example.tensor_indices)
        # Integers are 0 if the reference allows, so that the range of an index limits no size.
        ways = [(True, True)] if elements > _MAX_CPU_ELEMENTS else []
        for self._uses_meta, self._zeroes_integers in (*ways, (False, True), (False, False)):
            if (error := self._error_with({})) is None:
                return
        raise HarnessError("on its example, its reference raises") from error

    def takes(self, *changes: tuple[Sequence[Axis], int]) -> bool:
        """Return whether the reference works when each change gives its axes its size."""
        sizes = {axis: size for axes, size in changes for axis in axes}
        key = frozenset(sizes.items())
        if key not in self._answers:
            self._answers[key] = self._error_with(sizes) is None
        return self._answers[key]

    def _error_with(self, sizes: Mapping[Axis, int]) -> Exception | None:
        leaves = [sizes.get((index, None), leaf) for index, leaf in enumerate(self._leaves)]
        for index in self._example.tensor_indices:
            tensor = self._leaves[index]
            shape = [sizes.get((index, dim), size) for dim, size in enumerate(tensor.shape)]
            if self._uses_meta:
                leaves[index] = torch.empty(shape, dtype=tensor.dtype, device="meta")
            elif self._zeroes_integers and "int" in str(tensor.dtype):
                leaves[index] = tensor.new_zeros(shape)
            else:
                leaves[index] = resized(tensor, shape)
        try:
            # A user's dataclass may check its fields, and so refuse the sizes as a reference does.
            args, kwargs = pytree.tree_unflatten(leaves, self._example.structure)
            self._reference(*args, **kwargs)
        except Exception as error:
            return error
        return None
