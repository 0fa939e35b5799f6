"""The signature of a real call: the calls that differ from it only in having smaller sizes.

One call does not show which of its sizes must agree, so all equal sizes are taken to be one size.
A size does not shrink if an integer in the call may depend on it, as an offset or a position does.
"""

import math
from dataclasses import dataclass, field

from ...inputs.parameters import Domain, Parameter, Scalar, TensorParameter
from ...inputs.signature import Signature
from ...inputs.sizes import Dim, Size, Sizes
from ...model.case import ATEN, CAPTURED, FLOATS, Case
from ..aten import families, schemas
from ..aten.families import Family
from .call import CapturedCall, CapturedTensor

_SIZE_ARGUMENTS = {
    *schemas.SIZE_NAMES,
    *("input_sizes", "bias_sizes", "num_weights", "groups", "max_q", "max_k"),
}
_POSITIONS = ("start", "end", "index")  # along `dim`, as in the gradient of a slice
# A call may compute this many terms for each element that `most_elements` allows.
_WORK_PER_ELEMENT = 32
# Halving stops at these: for a size that is only ever a first dim, and for any other.
_MIN_OUTERMOST_SIZE, _MIN_INNER_SIZE = 2, 16


@dataclass(frozen=True)
class CapturedSignature(Signature):
    """The signature of one captured call.

    A case's `shape` is that of the first tensor. A case has a `sizes` argument only once it has
    been shrunk. Each size's `example` is its value in the captured call.

    Attributes:
        most_elements: If a tensor would have more elements than this, `sizes_of` gives smaller
            sizes than the case has.
    """

    most_elements: float = field(default=math.inf, kw_only=True)

    def sizes_of(self, case: Case) -> dict[str, int]:
        listed = case.arg("sizes") or [size.example for size in self.sizes]
        return self._fitted(dict(zip(self.size_named, listed, strict=True)))

    def write_sizes(self, case: Case, sizes: Sizes) -> Case:
        """Return the case at these sizes. It lists them only if they are not the captured ones."""
        is_whole = all(sizes[size.name] == size.example for size in self.sizes)
        shape = self.tensors[0].shape(sizes) if self.tensors else ()
        return case.replace(shape=shape, sizes=None if is_whole else tuple(sizes.values()))

    def admits(self, case: Case) -> bool:
        listed = case.arg("sizes") or [size.example for size in self.sizes]
        fits = len(listed) == len(self.sizes) and all(map(Size.takes, self.sizes, listed))
        return fits and case.dtype in self.dtypes

    def extents(self, case: Case) -> dict[str, int]:
        """Return each of the case's sizes, under the phrase with which a report quotes it."""
        return {f"{name} of at least {{:,}}": size for name, size in self.sizes_of(case).items()}

    def _fitted(self, sizes: dict[str, int]) -> dict[str, int]:
        """Halve sizes until the call is within `most_elements`, leaving row lengths till last.

        A kernel that exceeds a device's limit on tile size does so on long rows, and seldom on many
        rows.
        """
        # An op such as `randn` has no tensor but its result, whose dims are the argument `size`.
        scalars = (p for p in self.parameters if isinstance(p, Scalar))
        result = [p.value for p in scalars if p.name.startswith("size[") and type(p.value) is Dim]
        shapes = [*(tensor.dims for tensor in self.tensors), result]

        def is_too_large() -> bool:
            elements = max(math.prod(dim.evaluate(sizes) for dim in dims) for dims in shapes)
            work = math.prod(sizes.values()) if len(sizes) <= 3 else 0  # as of a matrix product
            return max(elements, work / _WORK_PER_ELEMENT) > self.most_elements

        if self.most_elements == math.inf or not is_too_large():
            return sizes
        innermost = {name for dims in shapes for dim in dims[-1:] for name in dim.names}
        inner = {name for dims in shapes for dim in dims[1:] for name in dim.names}
        minimums = {
            name: _MIN_INNER_SIZE if name in inner else _MIN_OUTERMOST_SIZE for name in sizes
        }
        while is_too_large() and (free := [n for n in sizes if sizes[n] >= 2 * minimums[n]]):
            name = max(free, key=lambda name: (name not in innermost, sizes[name]))
            sizes[name] = (sizes[name] + 1) // 2
        return sizes


def _is_size_argument(op: str, name: str) -> bool:
    return op.startswith(ATEN) and name.partition("[")[0] in _SIZE_ARGUMENTS


def _fixed_sizes(op: str, call: CapturedCall) -> set[int]:
    """Return the sizes that cannot shrink without the risk of making the call invalid."""
    every_size = {size for tensor in call.tensors for size in tensor.shape}
    if not op.startswith(ATEN):
        # Offsets, lengths and block tables may refer to any size, and the kernel trusts them.
        has_integers = any("int" in tensor.dtype and tensor.shape for tensor in call.tensors)
        # Without those, only a size that equals an integer argument is kept.
        return every_size if has_integers else {x for x in call.leaves if type(x) is int}
    named = dict(zip(call.names, call.leaves, strict=True))
    # A call that names a position along `dim` keeps that dim's size.
    if type(dim := named.get("dim")) is int and int in map(type, map(named.get, _POSITIONS)):
        sizes = tuple(size for name, size in named.items() if name.startswith("input_sizes["))
        shapes = (sizes, *(tensor.shape for tensor in call.tensors))
        return {named.get("end") or 0, *(s[dim] for s in shapes if -len(s) <= dim < len(s))}
    is_spatial = families.family_of(op) == Family.POOLING or "conv" in op
    if is_spatial and "backward" in op:  # the sizes of its images follow from one another
        return {size for tensor in call.tensors for size in tensor.shape[2:]}
    if "attention" in op:  # the key's head count must go on dividing the query's
        return {tensor.shape[1] for tensor in call.tensors if len(tensor.shape) == 4}
    return every_size if "group_norm" in op or "embedding_bag" in op else set()


def _domain_of(op: str, tensor: CapturedTensor) -> Domain:
    """Return the rule that generated values must follow to replace the captured ones.

    `Domain.EXAMPLE` means that no rule is known, so the captured values are kept.
    """
    if "float" in tensor.dtype:
        # `low` is the smallest value that the captured tensor held.
        return Domain.POSITIVE if tensor.low >= 0 else Domain.ANY
    is_index = op.startswith(ATEN) and families.family_of(op) == Family.INDEX
    return Domain.INDICES if is_index and tensor.dtype in ("int64", "int32") else Domain.EXAMPLE


def signature_of(op: str, call: CapturedCall, most_elements: float) -> CapturedSignature:
    """Return a signature for a captured call, in which equal sizes vary together."""
    dtypes = [tensor.dtype for tensor in call.tensors]
    main_dtype = next((d for d in dtypes if d in FLOATS), dtypes[0] if dtypes else "float32")
    fixed, sizes = {0, 1, *_fixed_sizes(op, call)}, dict[int, Size]()

    def dim_of(size: int, name: str) -> Dim:
        if size in fixed or size < 0:
            return Dim((), size)
        # `small` is the value that a size keeps while another size is varied.
        return Dim((sizes.setdefault(size, Size(name, size, small=2, takes_zero=False)).name,))

    parameters: list[Parameter] = []
    for name, leaf in zip(call.names, call.leaves, strict=True):
        if isinstance(leaf, CapturedTensor):
            domain = _domain_of(op, leaf)
            tensor = TensorParameter(
                name,
                tuple(dim_of(size, f"{name}.shape[{i}]") for i, size in enumerate(leaf.shape)),
                "" if leaf.dtype == main_dtype else leaf.dtype,
                domain,
                below=Dim((), max(int(leaf.high), 0) + 1) if domain == Domain.INDICES else None,
                is_differentiable=leaf.requires_grad,
            )
            parameters.append(tensor)
        elif type(leaf) is int and _is_size_argument(op, name):
            parameters.append(Scalar(name, dim_of(leaf, name)))
        else:
            parameters.append(Scalar(name, leaf))
    return CapturedSignature(
        op,
        tuple(parameters),
        tuple(sizes.values()),
        (main_dtype,),
        plain_values=CAPTURED,
        most_elements=most_elements,
    )
