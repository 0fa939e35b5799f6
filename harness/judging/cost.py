"""Counting a reference's flops and its largest tensor, by running it on meta tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .oracles import steps
from .oracles.trace import QuietMode


@dataclass
class Count:
    """The work that one run of a reference does."""

    peak: int = 0  # the element count of the largest tensor
    product_flops: int = 0  # of matrix products, convolutions and attention
    other_flops: int = 0  # one for each element of each other op that does arithmetic

    @property
    def flops(self) -> int:
        """Return the flops of the matrix products alone, as is customary, if there are any."""
        return self.product_flops or self.other_flops


class _CausalShares(TorchFunctionMode):
    """Records the share of attention's scores that a causal mask keeps.

    The key is the shape of the scores: (batch times heads, queries, keys).
    """

    def __init__(self) -> None:
        super().__init__()
        self.shares: dict[tuple[int, int, int], float] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run a torch function, and note the share that is kept if it is causal attention."""
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention and len(args) > 1:
            queries, keys = args[0].shape[-2], args[1].shape[-2]
            is_causal = kwargs.get("is_causal") or args[5:6] == (True,)
            if is_causal and (diagonal := min(queries, keys)):
                masked_scores = diagonal * keys - diagonal * (diagonal + 1) / 2
                self.shares[args[0].shape[:-2].numel(), queries, keys] = (
                    1 - masked_scores / queries / keys
                )
        return func(*args, **kwargs)


class _FlopCounter(QuietMode):
    """Adds the work of each op that is dispatched to `count`."""

    def __init__(self, causal: _CausalShares) -> None:
        super().__init__()
        self.count, self._causal = Count(), causal

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run an op, and update the flop counts and the size of the largest tensor."""
        from torch.utils.flop_counter import flop_registry

        kwargs, count = kwargs or {}, self.count
        result = func(*args, **kwargs)
        tensors = [x for x in (*tree_leaves(args), *tree_leaves(result)) if torch.is_tensor(x)]
        size = max((tensor.numel() for tensor in tensors), default=0)
        count.peak = max(count.peak, size)
        if formula := flop_registry.get(func.overloadpacket):
            # A product with attention's scores, transposed or not, does only the causal share.
            matrix_shapes = {
                (x.shape[:-2].numel(), *sizes)
                for x in tensors
                for sizes in (x.shape[-2:], x.shape[:-3:-1])
            }
            shares = (s for shape, s in self._causal.shares.items() if shape in matrix_shapes)
            share = min(shares, default=1)
            count.product_flops += round(formula(*args, **kwargs, out_val=result) * share)
        elif not steps.only_moves(func):  # a copy or a view does no arithmetic
            count.other_flops += size
        return result


def count_on_meta(run: Callable[[], Any]) -> Count | None:
    """Count the work of `run`, which calls a reference on meta tensors.

    Return None if `run` raises, as it does when the reference needs its tensors' values.
    """
    try:
        with _CausalShares() as causal, _FlopCounter(causal) as counter:
            run()
    except Exception:
        return None
    return counter.count
