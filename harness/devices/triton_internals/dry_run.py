"""Calling a function without running its Triton kernels, which leaves the GPU free for others."""

import contextlib
from collections.abc import Callable
from typing import Any

from triton.runtime.jit import JITFunction

from .patching import wrapped


def skipping_launches(compiles: bool) -> contextlib.AbstractContextManager[None]:
    """Inside the block, a launch only compiles its kernel or, without `compiles`, does nothing."""

    def run(plain: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `JITFunction.run`, whose original is `plain`."""
        return plain(kernel, *args, **kwargs | {"warmup": True}) if compiles else None

    return wrapped(JITFunction, {"run": run})
