"""Adjustments to the libraries, other than Triton, that build a kernel when it is first used.

Nothing here is needed to tell a build from a hang: `isolation.compilers` does that for any library.
No library is imported here: each is patched when the user's code imports it.
"""

import functools
import os
from types import ModuleType
from typing import Any

from ..isolation.import_hooks import after_import
from .triton_internals.hooks import BUILDS

# Every build of a library, or read of its compile cache, goes through this function of this module.
# Helion is absent because it builds through Triton.
_BUILD_FUNCTIONS = {
    "torch.utils.cpp_extension": "_jit_compile",
    "cupy.cuda.compiler": "_compile_module_with_cache",
}


def prepare(skips_autotuning: bool) -> None:
    """Count these libraries' builds, and let several worker processes build one extension.

    With `skips_autotuning`, Helion uses its default config unless the user has given configs or set
    HELION_AUTOTUNE_EFFORT. Its search takes minutes for each shape, and a check has over a hundred
    shapes.
    """
    for module_name, function_name in _BUILD_FUNCTIONS.items():
        after_import(module_name, functools.partial(_count_builds, function_name))
    after_import("torch.utils.file_baton", _take_turns_building)
    if skips_autotuning:
        os.environ.setdefault("HELION_AUTOTUNE_EFFORT", "none")


def _count_builds(function_name: str, module: ModuleType) -> None:
    """Make the module's build function, if this version has it, add 1 to `BUILDS.count`."""
    if (build := getattr(module, function_name, None)) is None:
        return

    @functools.wraps(build)
    def counted(*args: Any, **kwargs: Any) -> Any:
        BUILDS.count += 1
        return build(*args, **kwargs)

    setattr(module, function_name, counted)


def _take_turns_building(module: ModuleType) -> None:
    """Make a worker that has waited for another's build of an extension run the build itself.

    That costs nothing if the other succeeded. If it failed or was killed, torch would go on to
    import a file that does not exist, and the ImportError would be blamed on the kernel.
    """
    try_acquire = module.FileBaton.try_acquire

    def acquire(baton: Any) -> bool:
        while not try_acquire(baton):
            baton.wait()
        return True

    module.FileBaton.try_acquire = acquire
