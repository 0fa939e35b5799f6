"""Keeping the grader's own code out of a solution's `torch.compile`."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def hidden_from_dynamo(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a hook that may run inside a compiled function, where Dynamo would trace it.

    `torch.compiler.disable` does the same, but it imports Dynamo, which takes seconds.
    """

    @functools.wraps(function)
    def hidden(*args: P.args, **kwargs: P.kwargs) -> T:
        set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
        callback = set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            set_eval_frame(callback)

    return hidden
