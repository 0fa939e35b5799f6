"""Caches and shortcuts that speed up the interpreter, and change none of its results.

Triton builds its type objects anew for every operation, which is half the cost of a small tile.
Each `patch` returns the function that it replaces, which a shortcut calls in the other cases.
"""

import functools
import inspect
import types
from typing import Any

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from ..patching import patch

# The cache of promotions needs a limit, because every Python number is a key of its own.
_MAX_PAIRS = 50_000


def install() -> None:
    """Put all the patches of this module into Triton."""
    _cache_types()
    _cache_derived_types()
    _cache_promotions()
    _cache_signatures()
    _cache_broadcasts()
    _shorten_builtin_calls()
    _compare_dtypes_by_name_first()


def _shorten_builtin_calls() -> None:
    """Call each function of `tl` through one wrapper, where Triton has two and copies keywords."""
    requires_semantic = tl.core.builtin(lambda: None).__code__

    def patch_builtin(owner: Any, name: str, builtin: Any, builder: Any, *_: Any) -> None:
        function = builtin.__wrapped__ if builtin.__code__ is requires_semantic else builtin
        semantic = getattr(interpreter, "interpreter_semantic", None) or TritonSemantic(builder)

        def interpreted(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
            return function(*args, _semantic=semantic, **kwargs)

        setattr(owner, name, interpreted)

    patch(interpreter, "_patch_attr", patch_builtin, "obj", "name", "member", "builder")


def _compare_dtypes_by_name_first() -> None:
    """Compare two plain dtypes without first searching one for a nested `tl.constexpr`."""

    def is_equal(self: Any, other: Any) -> Any:
        return self.name == other.name if type(other) is tl.dtype else compare(self, other)

    compare = patch(tl.dtype, "__eq__", is_equal, "other")


def _cache_broadcasts() -> None:
    """Work out once for each pair of block types of one rank what they broadcast to."""
    result_types: dict[Any, tuple[list[int], Any, Any]] = {}

    def broadcast(self: Any, lhs: Any, rhs: Any) -> tuple[Any, Any]:
        # A block type's `_key` is its dtype's name and then its sizes. A scalar type has none.
        left, right = getattr(lhs.type, "_key", None), getattr(rhs.type, "_key", None)
        if not (left and right and len(left) == len(right)):
            return checked(self, lhs, rhs)
        if left[1:] == right[1:]:
            return lhs, rhs
        if (left, right) not in result_types:
            lhs, rhs = checked(self, lhs, rhs)
            result_types[left, right] = list(lhs.type._key[1:]), lhs.type, rhs.type
            return lhs, rhs
        shape, left_type, right_type = result_types[left, right]
        if left != left_type._key:
            lhs = tl.tensor(self.builder.create_broadcast(lhs.handle, shape), left_type)
        if right != right_type._key:
            rhs = tl.tensor(self.builder.create_broadcast(rhs.handle, shape), right_type)
        return lhs, rhs

    checked = patch(TritonSemantic, "broadcast_impl_value", broadcast, "lhs", "rhs")


def _cache_signatures() -> None:
    """Cache kernels' signatures, which the interpreter reads twice for each launch."""
    cached_inspect = types.SimpleNamespace(**vars(inspect))
    cached_inspect.getfullargspec = functools.lru_cache(1024)(inspect.getfullargspec)
    signature = functools.lru_cache(1024)(inspect.signature)

    def arguments(function: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    cached_inspect.getcallargs = arguments
    patch(interpreter, "inspect", cached_inspect)


def _cache_derived_types() -> None:
    """Cache the types that Triton derives from a block type.

    They are found by the block type's `_key`, its dtype's name and sizes, which `_cache_types`
    sets.
    """
    derived: dict[Any, Any] = {}

    def with_element_ty(self: Any, scalar_ty: Any) -> Any:
        if (key := (getattr(self, "_key", None), scalar_ty.name))[0] is None:
            return make(self, scalar_ty)
        if key not in derived:
            derived[key] = make(self, scalar_ty)
        return derived[key]

    def to_ir(self: Any, builder: Any) -> Any:
        if (key := getattr(self, "_key", None)) is None:
            return convert(self, builder)
        if key not in derived:
            derived[key] = convert(self, builder)
        return derived[key]

    make = patch(tl.block_type, "with_element_ty", with_element_ty)
    convert = patch(tl.block_type, "to_ir", to_ir)


def _promotion_key(operand: Any) -> Any:
    """Return a cache key for an operand of a binary operation, or None if it cannot have one.

    The key holds all that Triton's type promotion reads of the operand.
    """
    if type(operand) is tl.tensor:
        return getattr(operand.type, "_key", None) or getattr(operand.type, "name", None)
    return (type(operand), operand) if type(operand) in (int, float, bool) else None


def _cache_promotions() -> None:
    """Check each pair of operand types once. After that only the conversions are left to do."""
    promoted: dict[Any, tuple[Any, Any]] = {}

    def converted(semantic: Any, operand: Any, dtype: Any) -> Any:
        if type(operand) is not tl.tensor:
            return semantic.scalar_constant(operand, dtype=dtype)
        return operand if operand.dtype.name == dtype.name else semantic.cast(operand, dtype)

    def operands(self: Any, lhs: Any, rhs: Any, *flags: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Promote and broadcast two operands, using the dtypes found for such a pair before."""
        key = (_promotion_key(lhs), _promotion_key(rhs), *flags, *kwargs.items())
        if key not in promoted:
            lhs, rhs = checked(self, lhs, rhs, *flags, **kwargs)
            if None not in key[:2] and len(promoted) < _MAX_PAIRS:
                promoted[key] = (lhs.dtype, rhs.dtype)
            return lhs, rhs
        left_dtype, right_dtype = promoted[key]
        lhs, rhs = converted(self, lhs, left_dtype), converted(self, rhs, right_dtype)
        if type(lhs.type) is type(rhs.type) is tl.dtype:  # two scalars
            return lhs, rhs
        return self.broadcast_impl_value(lhs, rhs)

    checked = patch(TritonSemantic, "binary_op_type_checking_impl", operands, "lhs", "rhs")


def _cache_types() -> None:
    """Build each block type and tensor type once, and copy its attributes after that."""
    blocks: dict[Any, dict[str, Any]] = {}
    tensors: dict[Any, tuple[Any, Any]] = {}
    numpy_types: dict[str, Any] = {}

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
        if any(type(size) is not int for size in sizes):
            return new_block(self, element_ty, shape)
        if (key := (element_ty.name, *sizes)) not in blocks:
            new_block(self, element_ty, shape)
            blocks[key] = {**vars(self), "_key": key}
        return vars(self).update(blocks[key], element_ty=element_ty)

    def tensor(self: Any, handle: Any, type: Any) -> None:
        if (key := getattr(type, "_key", None) or getattr(type, "name", None)) is None:
            return new_tensor(self, handle, type)
        if key not in tensors:
            new_tensor(self, None, type)
            tensors[key] = self.shape, self.numel
        self.shape, self.numel = tensors[key]
        self.handle, self.type, self.dtype = handle, type, type.scalar
        return None

    def numpy_type(dtype: Any) -> Any:
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = to_numpy(dtype)
        return numpy_types[dtype.name]

    new_block = patch(tl.block_type, "__init__", block_type, "element_ty", "shape")
    new_tensor = patch(tl.tensor, "__init__", tensor, "handle", "type")
    to_numpy = patch(interpreter, "_get_np_dtype", numpy_type)
