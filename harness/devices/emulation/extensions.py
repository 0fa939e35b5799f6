"""A stand-in for a CUDA extension that `torch.utils.cpp_extension` would build.

With nvcc but no GPU, the real extension would build, fail to launch without a word, and leave its
output unwritten, which looks like a bug. The stand-in makes each call "not checked" instead, and
lets the rest of the user's file be imported and checked.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from ...isolation.import_hooks import after_import
from ..triton_internals.interpreting.errors import NeedsGpuError


class _UnbuiltExtension(ModuleType):
    """A module that has every function, each of which raises NeedsGpuError."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.refuse

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsGpuError(f"the CUDA extension {self.__name__} cannot be emulated")


def install() -> None:
    """From now on, build only those extensions that have no CUDA source."""
    after_import("torch.utils.cpp_extension", _skip_cuda_builds)


def _skip_cuda_builds(cpp_extension: Any) -> None:
    """Make `load` and `load_inline` return a stand-in for any extension with CUDA source."""
    build = cpp_extension._jit_compile  # both `load` and `load_inline` end in this

    @functools.wraps(build)
    def build_unless_cuda(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(build).bind(*args, **kwargs).arguments
        sources = map(str, arguments["sources"])
        if not (arguments.get("with_cuda") or any(map(cpp_extension._is_cuda_file, sources))):
            return build(*args, **kwargs)
        extension = _UnbuiltExtension(arguments["name"])
        if not arguments.get("is_python_module", True):  # it would register ops in `torch.ops`
            extension.refuse()
        return extension

    cpp_extension._jit_compile = build_unless_cuda
