"""Faults for the ops that real models use. This file is an `--impl` with one of them, `$FAULT`.

It also finds out, by other means than the harness, which call the fault first changes: hooks on the
modules name the one that is running, and tag autograd's nodes for the backward pass. That call is
written to the file `$TRUTH`.
"""

import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.modules import module as modules
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten


class Planted(NamedTuple):
    """A fault. `kernel` takes aten's own op and then the call's arguments."""

    program: str  # the arguments of real_models.py
    op: str
    kernel: Callable[..., Any]


def through_half(x: Tensor) -> Tensor:
    """Return `x`, but infinite wherever float16 would overflow."""
    return x.where(x.half().isfinite(), x.half().to(x.dtype))


def without_tail(x: Tensor, dim: int, tile: int) -> Tensor:
    """Return `x` with zeros past the last whole tile along `dim`, if it has more than one."""
    length, x = x.shape[dim], x.clone()
    if length > tile:
        x.narrow(dim, length - length % tile, length % tile).zero_()
    return x


def with_first_changed(results: Any, change: Callable[[Tensor], Tensor]) -> tuple[Any, ...]:
    return results[0] if results[0] is None else change(results[0]), *results[1:]


def naive_tanh(op: Any, x: Tensor) -> Tensor:
    return op(x).masked_fill((2 * x).exp().isinf(), math.nan)  # (e^2x - 1) / (e^2x + 1)


def naive_log_softmax(op: Any, x: Tensor, dim: int, to_float: bool) -> Tensor:
    total = x.exp().half().float().sum(dim, keepdim=True)  # with no maximum subtracted
    return op(x, dim, to_float).where((total > 0) & total.isfinite(), x - total.log())


def norm_with_half_squares(op: Any, x: Tensor, *rest: Any) -> Any:
    overflows = (x * x).half().isinf().any(-1, keepdim=True)
    return with_first_changed(op(x, *rest), lambda out: out.masked_fill(overflows, 0))


def last_duplicate_wins(op: Any, grad: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    rows = grad.reshape(-1, grad.shape[-1])
    return torch.zeros_like(op(grad, indices, *rest)).index_put_((indices.reshape(-1),), rows)


def heads_by_remainder(op: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **more: Any) -> Any:
    group = q.shape[1] // k.shape[1]  # query head h reads head h % kv_heads, and not h // group
    return op(q, k.repeat(1, group, 1, 1), v.repeat(1, group, 1, 1), *rest, **more)


def biased_running_variance(op: Any, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, variance, is_training, momentum, eps = rest
    results = op(x, weight, bias, mean, variance, is_training, momentum, eps)
    if is_training:
        variance -= momentum * x.var((0, 2, 3)) / (x.numel() / x.shape[1])
    return results


def overwriting_pool_gradient(op: Any, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    """Write each gradient in place of adding it, so that one of overlapping windows wins."""
    flat = torch.zeros_like(x).flatten(2).scatter_(2, rest[-1].flatten(2), grad.flatten(2))
    return flat.view(x.shape)


_GPT, _GPT_TRAIN = "distilgpt2 float32 --task generate", "distilgpt2 float32 --task train"
_LLAMA, _LLAMA_TRAIN = "smollm2 float32 --task generate", "smollm2 float32 --task train"
_LLAMA_HALF = "smollm2 bfloat16 --task generate"
_RESNET, _RESNET_TRAIN = "resnet18 float32 --task generate", "resnet18 float32 --task train"
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"

FAULTS = {
    "tanh overflows": Planted(_GPT, "tanh", naive_tanh),
    "layer norm squares in float16": Planted(_GPT, "native_layer_norm", norm_with_half_squares),
    "addmm saturates at 448": Planted(_GPT, "addmm", lambda op, *a: op(*a).clamp(-448, 448)),
    "addmm reads 2,048 terms": Planted(
        _GPT, "addmm", lambda op, bias, a, b: op(bias, a[:, :2048], b[:2048])
    ),
    "mm leaves the last tile of columns": Planted(
        _GPT, "mm", lambda op, a, b: without_tail(op(a, b), 1, 128)
    ),
    "pow drops the sign": Planted(_GPT, "pow.Tensor_Scalar", lambda op, x, p: op(x.abs(), p)),
    "embedding has 12-bit indices": Planted(
        _GPT, "embedding", lambda op, weight, indices, *a: op(weight, indices % 4096, *a)
    ),
    "attention is wrong for one query": Planted(
        _GPT,
        _ATTENTION,
        lambda op, q, k, v, *a, **m: (
            op(q, k[:, :, :-1], v[:, :, :-1]) if q.shape[2] == 1 else op(q, k, v, *a, **m)
        ),
    ),
    "log_softmax subtracts no maximum": Planted(_GPT_TRAIN, "_log_softmax", naive_log_softmax),
    "embedding's gradient skips duplicates": Planted(
        _GPT_TRAIN, "embedding_dense_backward", last_duplicate_wins
    ),
    "tanh's gradient lacks a square": Planted(
        "distilgpt2 bfloat16 --task train", "tanh_backward", lambda op, g, y: g * (1 - y)
    ),
    "pow squares in float16": Planted(
        _LLAMA, "pow.Tensor_Scalar", lambda op, x, p: through_half(op(x, p))
    ),
    "add saturates at 2^14": Planted(
        _LLAMA_HALF, "add.Tensor", lambda op, *a, **m: op(*a, **m).clamp(-(2**14), 2**14)
    ),
    "silu clamps its input": Planted(_LLAMA, "silu", lambda op, x: op(x.clamp(max=30))),
    "mm clips an outlier channel": Planted(
        _LLAMA_HALF, "mm", lambda op, a, b: op(a.clamp(-1000, 1000), b)
    ),
    "rsqrt flushes small input": Planted(_LLAMA, "rsqrt", lambda op, x: op(x.clamp(min=0.05))),
    "mean leaves the last tile": Planted(
        _LLAMA_HALF, "mean.dim", lambda op, x, *a: op(without_tail(x, -1, 512), *a)
    ),
    "neg ignores strides": Planted(
        _LLAMA,
        "neg",
        lambda op, x: op(x.as_strided(x.shape, x.contiguous().stride()) if x.dim() == 4 else x),
    ),
    "attention maps heads by remainder": Planted(_LLAMA_HALF, _ATTENTION, heads_by_remainder),
    "a cast truncates": Planted(
        _LLAMA_HALF,
        "_to_copy",
        lambda op, x, **m: op(
            (x.view(torch.int32) & -65536).view(x.dtype)
            if (x.dtype, m.get("dtype")) == (torch.float32, torch.bfloat16)
            else x,
            **m,
        ),
    ),
    "silu's gradient lacks a term": Planted(
        _LLAMA_TRAIN, "silu_backward", lambda op, g, x: g * x.sigmoid()
    ),
    "convolution is wrong with stride 2 and 1x1": Planted(
        _RESNET,
        "convolution",
        lambda op, x, w, *a: op(x.roll(1, -1) if w.shape[-1] == 1 else x, w, *a),
    ),
    "batch norm ignores eps": Planted(
        _RESNET, "native_batch_norm", lambda op, *a: op(*a[:-1], 1e-12)
    ),
    "relu is relu6": Planted(_RESNET, "relu_", lambda op, x: op(x).clamp_(max=6)),
    "mean divides by a padded count": Planted(
        "resnet18 bfloat16 --task generate", "mean.dim", lambda op, *a: op(*a) * (9 / 16)
    ),
    "batch norm keeps a biased variance": Planted(
        _RESNET_TRAIN, "native_batch_norm", biased_running_variance
    ),
    "max pool's gradient overwrites": Planted(
        _RESNET_TRAIN, "max_pool2d_with_indices_backward", overwriting_pool_gradient
    ),
    "relu's gradient passes at 0": Planted(
        _RESNET_TRAIN, "threshold_backward", lambda op, g, x, t: g * (x >= t)
    ),
    "convolution's gradient leaves the last column": Planted(
        "resnet18 bfloat16 --task train",
        "convolution_backward",
        lambda op, *a: with_first_changed(op(*a), lambda x: without_tail(x, -1, 5)),
    ),
    "addcdiv divides by at least 1e-6": Planted(
        _RESNET_TRAIN, "addcdiv_", lambda op, x, a, b, **m: op(x, a, b.clamp(min=1e-6), **m)
    ),
}


def _copy(x: Tensor) -> Tensor:
    """Return a copy with the same strides, and the same memory beside its elements."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def _random_like(x: Tensor) -> Tensor:
    """Return a tensor like `x` with the normal values that a test would draw, positive if it is."""
    if not x.is_floating_point() or 0 in x.stride():
        return x
    values = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    return _copy(x).copy_(values.abs() + 0.5 if (x > 0).all() else values)


class GroundTruth:
    """Follows the modules, and writes down the first call whose results the fault changes."""

    def __init__(self, fault: Planted, path: Path) -> None:
        self._fault, self._path, self._running = fault, path, [""]
        self._names: dict[Any, str] = {}
        packet, _, overload = fault.op.partition(".")
        self._op = getattr(getattr(aten, packet), overload or "default")
        modules.register_module_forward_pre_hook(self._enter)
        modules.register_module_forward_hook(self._leave)

    def _enter(self, module: Any, args: Any) -> None:
        for name, child in () if self._names else module.named_modules():
            self._names[child] = name or type(child).__name__
            self._names |= {id(p): self._names[child] for p in child.parameters(recurse=False)}
        self._tag(args)
        self._running.append(self._names.get(module, self._running[-1]))

    def _leave(self, module: Any, args: Any, output: Any) -> None:
        self._tag(output)
        self._running.pop()

    def _tag(self, tree: Any) -> None:
        """Mark each unmarked autograd node behind these tensors with the running module's name."""
        nodes = [x.grad_fn for x in tree_leaves(tree) if torch.is_tensor(x)]
        while nodes:
            if (node := nodes.pop()) and "module" not in node.metadata:
                node.metadata["module"] = self._running[-1]
                nodes += [earlier for earlier, _ in node.next_functions]

    def _fault_changes(self, args: Any, kwargs: Any) -> bool:
        """Return whether the fault alters a result of this call, or an argument that it writes."""

        def outputs(function: Callable[..., Any]) -> list[Tensor]:
            copies = tree_map_only(Tensor, _copy, args)
            leaves = tree_leaves((function(*copies, **kwargs), copies))
            return [x.nan_to_num() for x in leaves if torch.is_tensor(x)]

        wrong = outputs(lambda *a, **m: self._fault.kernel(self._op, *a, **m))
        return not all(map(torch.equal, wrong, outputs(self._op)))

    def kernel(self, *args: Any, **kwargs: Any) -> Any:
        """Run the faulty op, and describe in the file the first call that the fault changes.

        `needs_values` says that the same call on random values would not show the fault.
        """
        if not self._path.exists() and self._fault_changes(args, kwargs):
            node, owner = torch._C._current_autograd_node(), self._names.get(id(args[0]), "")
            module = node.metadata.get("module", "") if node else self._running[-1] or owner
            on_random = self._fault_changes(tree_map_only(Tensor, _random_like, args), kwargs)
            self._path.write_text(json.dumps({"module": module, "needs_values": not on_random}))
        return self._fault.kernel(self._op, *args, **kwargs)


if "FAULT" in os.environ:
    _fault = FAULTS[os.environ["FAULT"]]
    ATEN = {_fault.op: GroundTruth(_fault, Path(os.environ["TRUTH"])).kernel}
