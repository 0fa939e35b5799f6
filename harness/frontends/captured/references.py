"""References in plain PyTorch for the fused ops that real models call.

The reference of an aten call is the same overload on the CPU. For these ops that will not do: the
CPU has no such kernel, or its kernel hides the steps from which bounds on error are derived.

Each function takes the call's arguments by name, and some take the number of `results` to return.
It gives None for a result that each back end defines in its own way.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...model.faults import Obstacle, not_checked
from ..aten import schemas
from .call import CausalPart

aten = torch.ops.aten
Named = dict[str, Any]
Reference = Callable[[Named], Any]

# The op that a `_foreach_` op applies to each item, where their names differ.
_ITEM_OPS = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}


def _at_least_float32(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _attention_scores(named: Named) -> tuple[torch.Tensor, ...]:
    """Return the masked scores, and the query, key and value, all in at least float32.

    In grouped-query attention, the key's and the value's heads are repeated to match the query's.
    """
    if named.get("dropout_p"):
        raise not_checked("its dropout mask is not among its results", Obstacle.NO_SINGLE_ANSWER)
    query, key, value = (_at_least_float32(named[name]) for name in ("query", "key", "value"))
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = query @ key.mT * _attention_scale(named)
    if (mask := _attention_mask(named)) is not None:
        scores = scores + mask
    if causal := named.get("is_causal"):
        # In a part of a large call, a `CausalPart` stands for True. It has the positions that the
        # part's queries and keys had in the whole call.
        stored = (causal.queries, causal.keys) if isinstance(causal, CausalPart) else ((), ())
        queries, keys = (
            torch.tensor(positions or range(size), dtype=torch.int64, device=scores.device)
            for positions, size in zip(stored, scores.shape[-2:], strict=True)
        )
        scores = scores.masked_fill(keys > queries[:, None], -math.inf)
    return scores, query, key, value


def _attention_scale(named: Named) -> float:
    return named["query"].shape[-1] ** -0.5 if named.get("scale") is None else named["scale"]


def _attention_mask(named: Named) -> torch.Tensor | None:
    return named.get("attn_mask", named.get("attn_bias"))


def _attention(results: int, has_plain_logsumexp: bool, named: Named) -> tuple[Any, ...]:
    """Return attention's output, its logsumexp if that can be judged, and None for the rest.

    `has_plain_logsumexp` says that the op returns one value for each query, with no padding.
    """
    scores, _, _, value = _attention_scores(named)
    out = (aten._safe_softmax(scores, -1) @ value).to(named["query"].dtype)
    # Back ends pad the logsumexp, and differ in what it is for a row that is masked throughout.
    if not has_plain_logsumexp or _attention_mask(named) is not None:
        return out, *[None] * (results - 1)
    # The logsumexp serves only to recompute the probabilities, and need be no more exact than they
    # are. Its terms are rounded here, since the CPU's kernel uses a rough `exp` for half inputs.
    largest = scores.amax(-1, keepdim=True)
    terms = _at_least_float32((scores - largest).exp().to(out.dtype))
    return out, largest.squeeze(-1) + terms.sum(-1).log(), *[None] * (results - 2)


def _attention_backward(results: int, named: Named) -> tuple[Any, ...]:
    """Return the gradients that follow from the `out` and the `logsumexp` that were given.

    If those two were computed again here, this call would be blamed for the forward call's error.
    """
    scores, query, key, value = _attention_scores(named)
    grad = _at_least_float32(named.get("grad_out", named.get("grad_out_")))
    logsumexp = named["logsumexp"].flatten(2)[..., : query.shape[2], None]
    probabilities = (scores - logsumexp).exp().masked_fill(scores == -math.inf, 0)
    row_sums = (grad * _at_least_float32(named["out"])).sum(-1, keepdim=True)
    grad_scores = probabilities * (grad @ value.mT - row_sums)
    scale, heads = _attention_scale(named), named["key"].shape[1]
    of_query = grad_scores @ key * scale
    of_key, of_value = grad_scores.mT @ query * scale, probabilities.mT @ grad
    if heads < query.shape[1]:  # a kernel may round each query head's share before it adds them
        shares = (x.to(named["key"].dtype) for x in (of_key, of_value))
        of_key, of_value = (x.unflatten(1, (heads, -1)).sum(2) for x in shares)
    gradients = (x.to(named["query"].dtype) for x in (of_query, of_key, of_value))
    return *gradients, *[None] * (results - 3)


def _vendors_batch_norm(results: int, named: Named) -> tuple[Any, ...]:
    """Compute the batch norm of cuDNN or MIOpen with `native_batch_norm`."""
    out, mean, invstd = aten.native_batch_norm(*named.values())
    return out, *((mean, invstd) if named["training"] else (None, None)), *[None] * (results - 3)


def _vendors_batch_norm_backward(named: Named) -> Any:
    given = (named[name] for name in ("grad_output", "input", "weight"))
    saved = (named["save_mean"], named["save_var"])  # despite its name, `save_var` holds 1 / std
    return aten.native_batch_norm_backward(
        *given, None, None, *saved, True, named["epsilon"], [True] * 3
    )


def _norm_backward(op: Any, named: Named) -> tuple[Any, ...]:
    """Call a norm's backward op, in float32 if its statistics and weights differ in dtype.

    A GPU saves float32 statistics beside half weights, a mix that the CPU refuses.
    """
    x, saved = named["input"], named.get("mean", named.get("save_mean"))
    dtype = next(t.dtype for t in (named["weight"], named.get("bias"), x) if t is not None)
    if saved is None or saved.dtype == dtype:
        return op(*named.values())
    results = op(
        *(_at_least_float32(each) if torch.is_tensor(each) else each for each in named.values())
    )
    pairs = zip(results, (x.dtype, dtype, dtype), strict=True)
    return tuple(None if result is None else result.to(to) for result, to in pairs)


def _rms_norm(named: Named) -> tuple[torch.Tensor, torch.Tensor]:
    x, dims = _at_least_float32(named["input"]), list(range(-len(named["normalized_shape"]), 0))
    eps = torch.finfo(x.dtype).eps if named["eps"] is None else named["eps"]
    rstd = ((x * x).mean(dims, keepdim=True) + eps).rsqrt()
    out = x * rstd if named["weight"] is None else x * rstd * named["weight"]
    return out.to(named["input"].dtype), rstd


def _rms_norm_backward(named: Named) -> tuple[Any, Any]:
    weight, dims = named["weight"], list(range(-len(named["normalized_shape"]), 0))
    grad, normalised = (
        _at_least_float32(named["grad_out"]),
        _at_least_float32(named["input"]) * named["rstd"],
    )
    scaled = grad if weight is None else grad * weight
    of_input = (scaled - normalised * (scaled * normalised).mean(dims, True)) * named["rstd"]
    wants_input, wants_weight = named["output_mask"]
    return (
        of_input.to(named["input"].dtype) if wants_input else None,
        (grad * normalised).sum_to_size(weight.shape).to(weight.dtype) if wants_weight else None,
    )


def _softmax(op: Any, named: Named) -> torch.Tensor:
    """Call a softmax op, casting the input to float32 first in place of `half_to_float`.

    The CPU refuses that flag, which a GPU uses for `softmax(x, dtype=torch.float32)`.
    """
    x = named["self"].float() if named["half_to_float"] else named["self"]
    return op(x, named["dim"], False)


def _softmax_backward(op: Any, named: Named) -> torch.Tensor:
    grad = named["grad_output"]
    return op(grad, named["output"], named["dim"], grad.dtype).to(named["input_dtype"])


def _adam(is_decoupled: bool, named: Named) -> None:
    """Apply one Adam step in place to the first parameter, or an AdamW step if `is_decoupled`."""
    if named.get("grad_scale") is not None or named.get("found_inf") is not None:
        raise not_checked("the harness has no reference for a fused step with a gradient scaler")
    lr, decay = named["lr"], named["weight_decay"]
    stored = [named[name][0] for name in ("self", "grads", "exp_avgs", "exp_avg_sqs")]
    parameter, grad, mean, square = map(_at_least_float32, stored)
    # A GPU's kernel rounds beta before it computes `1 - beta`, which loses three digits for 0.999.
    betas = torch.tensor([named["beta1"], named["beta2"]], dtype=torch.float64)
    beta1, beta2 = betas.to(parameter.dtype)
    step, grad = named["state_steps"][0], -grad if named["maximize"] else grad
    if is_decoupled:
        parameter = parameter - lr * decay * parameter
    elif decay:
        grad = grad + decay * parameter
    mean, square = beta1 * mean + (1 - beta1) * grad, beta2 * square + (1 - beta2) * grad * grad
    divisor = square.maximum(named["max_exp_avg_sqs"][0]) if named["amsgrad"] else square
    update = lr / (1 - beta1**step) * mean / ((divisor / (1 - beta2**step)).sqrt() + named["eps"])
    stored[0].copy_(parameter - update)
    stored[2].copy_(mean)
    stored[3].copy_(square)
    if named["amsgrad"]:
        named["max_exp_avg_sqs"][0].copy_(divisor)


def _foreach(op: Any, named: Named) -> list[torch.Tensor] | None:
    """Compute a `_foreach_` op with the plain op. Return None if it works in place.

    The tracer splits such calls, so each list has only one item.
    """
    packet = op.overloadpacket.__name__.removeprefix("_foreach_")
    items = {n: x[0] if isinstance(x, list | tuple) else x for n, x in named.items()}
    base_name, options = packet.removesuffix("_"), {}
    for name in ("alpha", "dtype", "value"):
        if name in items:
            options[name] = items.pop(name)
    if base_name.startswith("addc") and "scalars" in items:
        options["value"] = items.pop("scalars")
    first = items["self"]
    if base_name in ("copy", "zero"):
        results = torch.zeros_like(first) if base_name == "zero" else items["src"].to(first.dtype)
    else:
        results = getattr(aten, _ITEM_OPS.get(base_name, base_name))(*items.values(), **options)
    if not packet.endswith("_"):
        return [results]
    first.copy_(results)
    return None


def reference_for(op: Any) -> Callable[..., Any] | None:
    """Return a function that stands in for an overload on the CPU, or None if it needs none."""
    base_name, results = schemas.base_name(op.name()), len(op._schema.returns)
    reference: Reference
    if schemas.out_names(op):
        return None
    if base_name.startswith("_scaled_dot_product_") and "math" not in base_name:
        reference = partial(_attention, results, "flash" in base_name)
        reference = partial(_attention_backward, results) if "backward" in base_name else reference
    elif base_name in ("cudnn_batch_norm", "miopen_batch_norm"):
        reference = partial(_vendors_batch_norm, results)
    elif base_name in ("cudnn_batch_norm_backward", "miopen_batch_norm_backward"):
        reference = _vendors_batch_norm_backward
    elif base_name in ("native_layer_norm_backward", "native_batch_norm_backward"):
        reference = partial(_norm_backward, op)
    elif base_name in ("_fused_rms_norm", "_fused_rms_norm_backward"):
        reference = _rms_norm_backward if "backward" in base_name else _rms_norm
    elif base_name in ("_softmax", "_log_softmax"):
        reference = partial(_softmax, op)
    elif base_name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        reference = partial(_softmax_backward, op)
    elif base_name in ("_fused_adam", "_fused_adamw") and not results:
        reference = partial(_adam, base_name.endswith("w"))
    elif base_name.startswith("_foreach_"):
        reference = partial(_foreach, op)
    else:
        return None
    return lambda *args, **kwargs: reference(schemas.by_name(op, args, kwargs))
