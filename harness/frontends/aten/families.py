"""The catalogue's rules: by family, and a short table of exceptions with their reasons."""

import functools
import re
from typing import Any

import torch

from ...model.case import Case
from . import schemas

POINTWISE, REDUCTION, SCAN, NORM, PRODUCT = "pointwise", "reduction", "scan", "norm", "product"
INDEX, SORT, POOLING, CREATION, RANDOM = "index", "sort", "pooling", "creation", "random"
OTHER = "other"
# A card has no integer kernel for most of these, though the CPU has.
FLOATS_ONLY = (NORM, PRODUCT, POOLING)
_MEAN = 1  # of a loss's reductions

_BY_NAME = {
    PRODUCT: r"(^|_|add|b)(mm|mv)$|dot|conv(\d|olution|_)|^(bi)?linear$|^addr$|outer|inner|matmul"
    r"|attention|einsum",
    SCAN: r"cum(sum|prod|max|min)",
    NORM: r"(layer|group|batch|instance|rms|weight)_norm|softmax",
    POOLING: r"pool|upsample|im2col|col2im|grid_sampler",
    SORT: r"sort|topk|kthvalue|median|^mode|unique|bucketize|quantile|isin$",
    INDEX: r"index|gather|scatter|embedding|^take|^put|masked_select|nonzero"
    r"|one_hot|nll_loss|bincount",
    REDUCTION: r"^(nan)?(sum|mean)|^prod|^(arg|a)?(max|min)$|aminmax|^(all|any|trace)$"
    r"|^(var|std)|norm$|logsumexp|loss|cross_entropy|kl_div",
}

_LEFT_OUT = {
    r"empty|^resize|^set$": "its values are unspecified",
    r"^as_strided|_reshape_alias|_reshape_copy": "it depends on the memory beside the tensor",
    r"^(_?linalg_(?!vector_norm|cross|vecdot|matmul|diagonal|multi_dot|vander)"
    r"|lu|_lu|svd|qr|eig|geqrf|"
    r"or[gm]qr|cholesky|triangular_solve|p?inverse|s?logdet|det$"
    r"|nuclear_norm|matrix_(exp|power))": (
        "a factorisation has many right answers, and its error depends on the condition number"
    ),
    r"fft|stft|complex|^polar|^imag$|view_as_real": "complex numbers are not judged",
    r"sparse|mkldnn|nnpack|nested|quantize|_dual|_primal": "it is for other kinds of tensor",
    r"dist_backward": "it tests for equality with a rounded result",
    r"max_unpool|segment_reduce|ctc_loss|multilabel_m": "its indices follow a rule of their own",
    r"^(is_(?!nonzero)|sym_|_has_|_is_zerotensor|_efficientzero|size$|stride$|dense_dim|result_type|"
    r"can_cast|promote_types|"
    r"data$|detach|lift|alias$|_?pin_memory|requires_grad|retain_grad|output_nr|_version)"
    r"(?!_?copy|_fresh_copy)": ("it computes nothing"),
}

# For these stems: the results that PyTorch leaves open, and why.
UNSPECIFIED = {
    "log_sigmoid_forward": ((1,), "the buffer is each back end's own"),
    **dict.fromkeys(
        ("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only"),
        ((1, 2, 3), "the bookkeeping is each back end's own"),
    ),
    "_batch_norm_with_update": ((3,), "the reserve is each back end's own"),
    "_batch_norm_no_update": ((1, 2, 3), "nothing is saved outside training"),
    "_native_batch_norm_legit_no_training": ((1, 2), "nothing is saved outside training"),
    "_batch_norm_impl_index": ((1, 2, 3, 4), "what is saved is each back end's own"),
    "mode": ((1,), "any index of the commonest value is right"),
}

_NOT_FINITE = ("specials", "nan", "inf", "masked")
# For these stems: the recipes of values that have no defined result.
_UNDEFINED = {
    # A shift past the width, or an overflow that shows otherwise than by wrapping.
    r"shift|pow|gcd|lcm|ldexp|abs|polynomial|distance|triplet": ("ends",),
    r"^(heaviside|diff|nan_to_num|cov|corrcoef)$": ("ends",),
    r"^(std|var)_mean$": ("masked",),  # by Welford's method, the mean of an infinity is NaN
    r"polynomial": _NOT_FINITE,  # a degree is cast to an integer; at infinity a card never returns
    r"^(mode|unique_dim)$": ("specials", "nan"),  # NaN has no place in their order
}
# Where a step falls on a whole number, an integer result may lie to either side.
NO_INTEGERS = ("linspace", "logspace")


@functools.cache
def family_of(name: str) -> str:
    op, stem = schemas.overload(name), schemas.stem(name)
    tags = {*op.tags, *schemas.functional(op).tags}
    kinds = [schemas.kind_of(argument) for argument in schemas.parameters(op).values()]
    if torch.Tag.nondeterministic_seeded in tags and "attention" not in stem:
        return RANDOM
    if not any("Tensor" in kind for kind in kinds) or re.search(r"_like$|^new_", stem):
        return CREATION
    if torch.Tag.pointwise in tags:
        return POINTWISE
    named = (family for family, pattern in _BY_NAME.items() if re.search(pattern, stem))
    return next(named, OTHER)


def why_left_out(name: str) -> str:
    """Empty if nothing but a lack of examples would keep it out."""
    if (op := schemas.overload(name)) is None:
        return "Python cannot call it"
    for pattern, reason in _LEFT_OUT.items():
        if re.search(pattern, schemas.stem(name)):
            return reason
    if torch.Tag.inplace_view in op.tags:
        return "it changes a tensor's shape, and no value"
    if not op._schema.returns:
        return "it returns nothing"
    if schemas.outs(op) and torch.Tag.dynamic_output_shape in schemas.functional(op).tags:
        return "the size of its `out` depends on the values"
    if schemas.outs(op) and torch.Tag.generated in op.tags:
        return "torch generates it from its functional form"
    return ""


def is_undefined(case: Case) -> bool:
    stem = schemas.stem(case.op)
    if stem == "multi_margin_loss" and not case.numel:
        return True  # aten leaves the result unwritten
    return any(case.values in own and re.search(stems, stem) for stems, own in _UNDEFINED.items())


def unspecified(name: str, named: dict[str, Any]) -> tuple[int, ...]:
    """The places of the results that may hold anything."""
    stem = schemas.stem(name)
    if "batch_norm" in stem and "backward" not in stem and named.get("training") is False:
        return (1, 2, 3, 4)
    if re.fullmatch("native_(layer|group)_norm", stem) and not named["input"].numel:
        return (1, 2)  # the statistics of no elements
    if stem == "native_dropout" and not named["input"].numel:
        return (1,)  # the CPU gives the mask of no elements the input's dtype
    if stem.startswith("nll_loss") and stem.endswith("forward") and named.get("reduction") != _MEAN:
        return (1,)  # the total weight serves the mean alone
    if "unique" in stem:
        asked = ("return_inverse", "return_counts")
        return tuple(at for at, flag in enumerate(asked, 1) if not named.get(flag))
    masks = (
        value for key, value in named.items() if key.endswith("_mask") and isinstance(value, list)
    )
    unasked = tuple(at for at, wanted in enumerate(next(masks, ())) if not wanted)
    return unasked + UNSPECIFIED.get(stem, ((), ""))[0]
