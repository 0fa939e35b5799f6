"""The values of a definition's inputs, which in these formats depend on each input's name.

A definition is a problem of SOL-ExecBench or flashinfer-bench. Its "axes" are its named sizes, and
a workload is one call that it lists.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from ...inputs.sizes import Sizes
from ...model.errors import HarnessError

_MASKS = ("x_mask", "text_mask", "aspect_ratio_mask", "drop_mask", "attention_mask")
# The range of the uniform values of a state-space model's decays, by the input's name.
_DECAYS = {"A": (-1, -0.001), "A_log": (-5, -1), "g": (-5, 0), "A_cumsum": (-0.1, 0)}
# The axes that an input of indices may point into, by a pattern for its name.
_INDEXED_AXES = {
    r"topk_ids": ("num_local_experts", "num_experts"),
    r"positions": ("max_seq_len",),
    r".*_indices|block_table": ("num_pages", "state_cache_size", "pool_size"),
    r".*_last_page_len|seq_lens": ("page_size",),
}


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, "float4_e2m1fn_x2" if name == "float4_e2m1" else name, None)
    if not isinstance(dtype, torch.dtype):
        raise HarnessError(f"this torch has no dtype {name}")
    return dtype


class IndexMaker:
    """Makes offsets and indices that agree with each other, where the workload stores none.

    Parameters:
        totals: For each input of offsets, the axis whose value is its last element.
    """

    def __init__(self, axes: Sizes, totals: Mapping[str, str], device: torch.device) -> None:
        self.axes, self.device, self._totals = axes, device, totals
        self._weights: dict[int, torch.Tensor] = {}

    def integers(self, name: str, shape: tuple[int, ...]) -> torch.Tensor | None:
        """Return offsets, lengths or indices that suit the input's name, or None if unknown."""
        if name in self._totals:
            return self._offsets(shape[0] - 1, self.axes[self._totals[name]])
        for pattern, axes in _INDEXED_AXES.items():
            limit = next((self.axes[axis] for axis in axes if axis in self.axes), None)
            if limit and re.fullmatch(pattern, name):
                if "len" in name:
                    return torch.randint(1, limit + 1, shape, device="cpu")
                # They are distinct as far as they can be, since a kernel may write through them.
                order = torch.randperm(limit, device="cpu")
                return order[torch.arange(math.prod(shape), device="cpu") % limit].view(shape)
        return torch.randint(1, 200, shape, device="cpu") if name == "top_k" else None

    def _offsets(self, count: int, total: int) -> torch.Tensor:
        """Return `count + 1` offsets that split `total` into parts of random lengths.

        Every total is split in the same proportions, so a larger total gives longer parts.
        """
        weights = self._weights.setdefault(count, torch.rand(count, device="cpu").double() + 0.1)
        least = int(total >= count)  # no part is empty, if the total allows that
        parts = (weights / weights.sum() * (total - least * count)).long() + least
        parts[-1:] += total - parts.sum()
        return torch.cat([parts.new_zeros(1), parts.cumsum(0)])


def generate(
    name: str,
    tensor: Mapping[str, Any],
    shape: tuple[int, ...],
    index_maker: IndexMaker,
    varies: bool,
    in_workload: Mapping[str, Any],
) -> Any:
    """Return the value of an input that is random, or whose workload gives no usable value.

    Parameters:
        tensor: The definition's entry for the input, with its dtype, shape and description.
        varies: Whether a norm's weight and bias are random, and not ones and zeros.
        in_workload: The workload's entry for the input, such as `{"type": "random"}`.
    """
    dtype, device = dtype_named(tensor["dtype"]), index_maker.device
    description = (tensor.get("description") or "").lower()
    if tensor.get("shape") is None:  # a scalar; a float is taken for an eps or a softmax scale
        if not dtype.is_floating_point:
            return False if dtype == torch.bool else 0
        return 1e-5 if "eps" in name else index_maker.axes.get("head_dim", 128) ** -0.5
    if dtype == torch.bool:
        return torch.rand(shape, device=device) < 0.5
    if not dtype.is_floating_point:
        if (structured := index_maker.integers(name, shape)) is not None:
            if "low 16 bits = bfloat16" in description:  # each index is packed with its weight
                weights = torch.rand(shape, device="cpu").bfloat16()
                structured = structured << 16 | weights.view(torch.int16)
            return structured.to(device, dtype)
        info = torch.iinfo(dtype)
        low, high = max(info.min, -1024), min(info.max + 1, 1024)
        return torch.randint(low, high, shape, dtype=dtype, device=device)
    if tensor["dtype"].startswith("float4"):
        return torch.randint(0, 256, shape, dtype=torch.uint8, device=device).view(dtype)
    normal = torch.randn(shape, device=device)
    if dtype.itemsize == 1:  # float8
        return normal.clamp(-2, 2).to(dtype)
    if in_workload.get("type") != "random" and name in ("probs", "top_p"):
        return (normal.softmax(-1) if name == "probs" else normal.sigmoid()).to(dtype)
    return _floats(name, description, normal, dtype, varies).to(dtype)


def _floats(
    name: str, description: str, normal: torch.Tensor, dtype: torch.dtype, varies: bool
) -> torch.Tensor:
    """Turn normal draws into the values that SOL-ExecBench gives to an input of this name."""
    if norm := re.fullmatch(r".*norm\d*_(weight|bias)", name):
        return normal * (0.25 if varies else 0.0) + (norm[1] == "weight")
    is_square = normal.dim() > 1 and normal.shape[-1] == normal.shape[-2]
    is_causal = "attention mask" in description and "causal" in description
    if is_square and (is_causal or name in ("attention_mask", "causal_mask")):
        return torch.full_like(normal, torch.finfo(dtype).min).triu(1)
    is_binary = re.search(r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked", description)
    if name in _MASKS or (name.endswith("_mask") and is_binary):
        return normal > 0
    if wave := re.fullmatch(r"(cos|sin)(?:_cached)?|rope_(cos|sin)", name):
        return getattr(normal.clamp(-math.pi, math.pi), wave[1] or wave[2])()
    if re.fullmatch(r"(.*_)?(rstd|std|var|variance)\d*", name):
        return normal.abs() + 0.1
    if name in _DECAYS:
        low, high = _DECAYS[name]
        decays = torch.rand_like(normal) * (high - low) + low
        return decays.cumsum(-1) if name == "A_cumsum" else decays
    is_softmax = "softmax" in description and "output" in description
    if is_softmax or name in ("attn_weights", "attention_weights", "routing_weights"):
        return normal.softmax(-1)
    is_weight = re.fullmatch(r"(weight|.*_(weights?|projs?|weight_matrix))\d*", name)
    return normal / math.sqrt(normal.shape[-1]) if is_weight and normal.dim() > 1 else normal
