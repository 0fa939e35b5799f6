"""Asking a reference about inputs that it may not check, and so may crash on."""

import faulthandler
import itertools
import mmap
import os
import pickle
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..errors import HarnessError

T = TypeVar("T")
Function = Callable[..., Any]


def isolated(work: Callable[[Function], T], reference: Function, most_crashes: int = 40) -> T:
    """`work(reference)` in a child process. A call that ends one counts as refused in the next."""
    crashes: set[int] = set()
    latest = mmap.mmap(-1, 8)
    while len(crashes) < most_crashes:
        numbers = itertools.count(1)

        def guarded(*args: Any, _numbers: Any = numbers, **kwargs: Any) -> Any:
            if (number := next(_numbers)) in crashes:
                raise RuntimeError("the process dies")
            latest[:] = number.to_bytes(8, "little")
            return reference(*args, **kwargs)

        if answer := _in_a_child(lambda guarded=guarded: work(guarded)):  # type: ignore[misc]
            result = pickle.loads(answer)
            if isinstance(result, HarnessError):
                raise result
            return result
        if (number := int.from_bytes(latest, "little")) in crashes:
            break
        crashes.add(number)
    raise HarnessError("the reference ends its process when it is asked about other sizes")


def _in_a_child(work: Callable[[], Any]) -> bytes:
    """What `work` gives or is refused with, pickled; nothing if the child dies."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (pid := os.fork()) == 0:
            try:
                faulthandler.disable()
                torch.set_num_threads(1)  # the parent's threads are not here
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                try:
                    result = work()
                except HarnessError as error:
                    result = HarnessError(str(error))
                with open(writer, "wb") as pipe:
                    pipe.write(pickle.dumps(result))
            finally:
                os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        answer = pipe.read()
    os.waitpid(pid, 0)
    return answer
