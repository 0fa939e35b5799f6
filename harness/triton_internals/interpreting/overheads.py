"""Types are made anew for every operation, which is half of a small tile's cost. They are kept."""

from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from ..patching import patch


def install() -> None:
    blocks: dict[Any, dict[str, Any]] = {}
    tensors: dict[Any, dict[str, Any]] = {}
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
            tensors[key] = dict(vars(self))
        return vars(self).update(tensors[key], handle=handle, type=type, dtype=type.scalar)

    def numpy_type(dtype: Any) -> Any:
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = to_numpy(dtype)
        return numpy_types[dtype.name]

    new_block = patch(tl.block_type, "__init__", block_type, "element_ty", "shape")
    new_tensor = patch(tl.tensor, "__init__", tensor, "handle", "type")
    to_numpy = patch(interpreter, "_get_np_dtype", numpy_type)
