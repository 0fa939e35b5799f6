"""The catalogue's rules: by family, and a short table of exceptions with their reasons.

An overload's base name is, for example, `add` for `aten::add_.Tensor`. Names such as "ends" (an
integer dtype's extreme values) and "masked" (with -inf mixed in) are those of input distributions,
and `case.values` is one of them.
"""

import functools
import re
from fractions import Fraction
from typing import Any

import torch

from ...model.case import FLOATS, Case
from ...model.faults import TextEnum
from . import schemas
from .operands import BACKWARD_OF, leaves_of


class Family(TextEnum):
    """A sort of op, which decides the dtypes and the values that an overload is tried with."""

    POINTWISE = "pointwise"
    REDUCTION = "reduction"
    SCAN = "scan"
    NORM = "norm"
    PRODUCT = "product"  # matrix products, convolutions and attention; `prod` is a reduction
    INDEX = "index"
    SORT = "sort"
    POOLING = "pooling"
    CREATION = "creation"
    RANDOM = "random"
    OTHER = "other"


_MEAN = 1  # the value of a loss's `reduction` argument that takes the mean

# Patterns for the base names of each family. The first that matches decides.
_BY_NAME = {
    Family.PRODUCT: r"(^|_|add|b)(mm|mv)$|dot|conv(\d|olution|_)|^(bi)?linear$|^addr$|outer|inner"
    r"|matmul|attention|einsum",
    Family.SCAN: r"cum(sum|prod|max|min)",
    Family.NORM: r"(layer|group|batch|instance|rms|weight)_norm|softmax",
    Family.POOLING: r"pool|upsample|im2col|col2im|grid_sampler",
    Family.SORT: r"sort|topk|kthvalue|median|^mode|unique|bucketize|quantile|isin$",
    Family.INDEX: r"index|gather|scatter|embedding|^take|^put|masked_select|nonzero"
    r"|one_hot|nll_loss|bincount",
    Family.REDUCTION: r"^(nan)?(sum|mean)|^prod|^(arg|a)?(max|min)$|aminmax|^(all|any|trace)$"
    r"|^(var|std)|norm$|logsumexp|loss|cross_entropy|kl_div",
}

# Patterns for the base names that the catalogue leaves out, each with the reason.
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

# For ops of these names, the indices of the results that PyTorch leaves unspecified, and why.
_UNSPECIFIED = {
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
# For ops whose names match, the input distributions that have no defined result.
_UNDEFINED = {
    # These would shift by more than the dtype's width, or overflow in a way other than wrapping.
    r"shift|pow|gcd|lcm|ldexp|abs|polynomial|distance|triplet": ("ends",),
    r"^(heaviside|diff|nan_to_num|cov|corrcoef)$": ("ends",),
    r"^(std|var)_mean$": ("masked",),  # by Welford's method, the mean of an infinity is NaN
    r"polynomial": _NOT_FINITE,  # a degree is cast to an integer; at infinity a GPU never returns
    r"^(mode|unique_dim)$": ("specials", "nan"),  # NaN has no place in their order
}
# The input distributions to try besides normal values: for most families, and for the others.
_USUAL_SPECIAL_VALUES = ("nan", "masked", "ties", "negative")
_SPECIAL_VALUES = {
    Family.POINTWISE: ("specials", "wide", "tiny", "halves"),
    Family.INDEX: ("repeated", "nan"),
    Family.RANDOM: (),
    Family.CREATION: (),
    Family.PRODUCT: ("whole", "positive"),
    Family.NORM: ("negative", "constant", "nan"),
}


@functools.cache
def family_of(name: str) -> Family:
    """Return the family of an aten overload, going by its tags, arguments and name."""
    op, base_name = schemas.overload(name), schemas.base_name(name)
    tags = {*op.tags, *schemas.functional(op).tags}
    schema_types = [schemas.type_name(argument) for argument in schemas.parameters(op).values()]
    if torch.Tag.nondeterministic_seeded in tags and "attention" not in base_name:
        return Family.RANDOM
    if not any("Tensor" in kind for kind in schema_types) or re.search(r"_like$|^new_", base_name):
        return Family.CREATION
    if torch.Tag.pointwise in tags:
        return Family.POINTWISE
    matching = (family for family, pattern in _BY_NAME.items() if re.search(pattern, base_name))
    return next(matching, Family.OTHER)


def takes_integers(name: str) -> bool:
    """Return whether the overload is tried with integers and bools as well as with floats."""
    if schemas.base_name(name) in ("linspace", "logspace"):
        return False  # where a step falls on a whole number, the result may lie to either side
    # A GPU has no integer kernel for most of these, although the CPU has.
    return family_of(name) not in (Family.NORM, Family.PRODUCT, Family.POOLING)


def special_distributions(case: Case) -> tuple[str, ...]:
    """Return the input distributions, other than the plain one, to try in the case's dtype."""
    family = family_of(case.op)
    if case.dtype not in FLOATS:
        return () if family == Family.RANDOM or case.dtype == "int16" else ("ends",)
    names = _SPECIAL_VALUES.get(family, _USUAL_SPECIAL_VALUES)
    # The gradient at a NaN differs even between the code paths of one of aten's kernels.
    # Only a backward op's case has `BACKWARD_OF`, which names its forward op.
    return tuple(name for name in names if not (case.arg(BACKWARD_OF) and name in _NOT_FINITE))


def why_left_out(name: str) -> str:
    """Return why a rule leaves an overload out of the catalogue, or "" if none does."""
    if (op := schemas.overload(name)) is None:
        return "Python cannot call it"
    for pattern, reason in _LEFT_OUT.items():
        if re.search(pattern, schemas.base_name(name)):
            return reason
    if torch.Tag.inplace_view in op.tags:
        return "it changes a tensor's shape, and no value"
    if not op._schema.returns:
        return "it returns nothing"
    if schemas.out_names(op) and torch.Tag.dynamic_output_shape in schemas.functional(op).tags:
        return "the size of its `out` depends on the values"
    if schemas.out_names(op) and torch.Tag.generated in op.tags:
        return "torch generates it from its functional form"
    return ""


def is_undefined(case: Case) -> bool:
    """Return whether PyTorch defines no single result for a case, although it takes the call."""
    base_name = schemas.base_name(case.op)
    if base_name == "multi_margin_loss" and not case.numel:
        return True  # aten leaves the result unwritten
    if not _scales_agree(case) or _rounding_decides_pixel(case):
        return True
    return any(
        case.values in names and re.search(op, base_name) for op, names in _UNDEFINED.items()
    )


def _scales_agree(case: Case) -> bool:
    """Return whether an interpolation's scales give its output size, if the case has both."""
    scales = [value for name, _, value in leaves_of(case) if name.startswith("scales")]
    output_sizes = case.arg("output_size") if scales else None
    triples = zip(scales, case.shape[2:], output_sizes or (), strict=False)
    return all(int(size * scale) == output_size for scale, size, output_size in triples)


def _rounding_decides_pixel(case: Case) -> bool:
    """Return whether rounding may decide which pixel a nearest interpolation picks.

    It floors `index / scale`. Where that should be a whole number but the scale is not exact in
    binary, a correct kernel may land on either side.
    """
    if "nearest" not in case.op:
        return False
    scales = [x for name, _, x in leaves_of(case) if name.startswith("scale") and type(x) is float]
    denominators = (Fraction(str(scale)).denominator for scale in scales)
    pairs = zip(denominators, case.shape[2:], strict=False)
    return any(
        denominator.bit_count() > 1 and size >= denominator / 2 for denominator, size in pairs
    )


def unspecified(name: str, named_args: dict[str, Any]) -> tuple[int, ...]:
    """Return the indices of the results that may hold anything in a call with these arguments.

    In `named_args`, each tensor is given by a description, whose `numel` is an attribute.
    """
    base_name = schemas.base_name(name)
    if (
        "batch_norm" in base_name
        and "backward" not in base_name
        and named_args.get("training") is False
    ):
        return (1, 2, 3, 4)  # nothing is saved outside training
    if re.fullmatch("native_(layer|group)_norm", base_name) and not named_args["input"].numel:
        return (1, 2)  # the statistics of no elements
    if base_name == "native_dropout" and not named_args["input"].numel:
        return (1,)  # the CPU gives the mask of no elements the input's dtype
    if (
        base_name.startswith("nll_loss")
        and base_name.endswith("forward")
        and named_args.get("reduction") != _MEAN
    ):
        return (1,)  # the total weight serves the mean alone
    if "unique" in base_name:
        asked = ("return_inverse", "return_counts")
        return tuple(index for index, flag in enumerate(asked, 1) if not named_args.get(flag))
    masks = (  # a backward op's `output_mask` says which gradients are wanted
        value
        for key, value in named_args.items()
        if key.endswith("_mask") and isinstance(value, list)
    )
    unasked = tuple(index for index, wanted in enumerate(next(masks, ())) if not wanted)
    return unasked + _UNSPECIFIED.get(base_name, ((), ""))[0]
