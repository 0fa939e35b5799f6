"""Reserving Philox counters from a CUDA generator, so that no other draw uses them.

aten reserves counters under the generator's lock. Python can only read the offset and then set it,
and a draw that another thread makes between the two would be undone. So for that moment the
generator is given a spare state, from which any such draw comes. The spare has a random seed, so
`manual_seed` cannot reproduce that draw, just as it cannot reproduce the order of racing draws.
"""

import functools
import itertools
import operator
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

_ONE_AT_A_TIME = threading.RLock()
# The argument of the next reservation. It is a stack, since a signal handler may draw in between.
_wanted_words: list[int] = []


def reserve(generator: torch.Generator, device: torch.device, count: int) -> tuple[int, int]:
    """Reserve `count` counters for each CUDA thread. Return the seed and the first one's offset.

    The generator's offset counts random words, of which a counter gives four.
    """
    words = 4 * count
    if len(sys._current_frames()) == 1:  # There is no other Python thread.
        generator.set_offset((offset := generator.get_offset()) + words)
        return generator.initial_seed(), offset
    with _ONE_AT_A_TIME:
        _wanted_words.append(words)
        *_, seed, offset = next(_reservations(generator, device))
    return seed, offset


@functools.lru_cache(maxsize=16)
def _reservations(generator: torch.Generator, device: torch.device) -> Iterator[tuple[Any, ...]]:
    """Return an endless iterator. Each `next` makes one reservation, by the steps below in order.

    The steps are lazy `map`s of functions that are written in C, so no Python code runs between
    them. Neither a KeyboardInterrupt nor a thread that seeds or saves the generator can therefore
    come in while it has the spare state. Only an aten op that has already released the GIL can.
    """
    variables: dict[str, Any] = {}

    def read(name: str) -> Iterator[Any]:
        return map(variables.__getitem__, itertools.repeat(name))

    def assign(name: str, values: Iterator[Any]) -> Iterator[None]:
        return map(variables.__setitem__, itertools.repeat(name), values)

    methods, switch_to = type(generator), generator.graphsafe_set_state
    return zip(
        assign("words", iter(_wanted_words.pop, None)),
        assign("state", iter(generator.graphsafe_get_state, None)),  # The generator shares it.
        map(switch_to, itertools.repeat(_spare_state(device))),
        assign("seed", map(methods.initial_seed, read("state"))),
        assign("offset", map(methods.get_offset, read("state"))),
        map(methods.set_offset, read("state"), map(operator.add, read("offset"), read("words"))),
        map(switch_to, read("state")),
        read("seed"),
        read("offset"),
        strict=True,
    )


@functools.cache
def _spare_state(device: torch.device) -> torch.Generator:
    spare = torch.Generator(device)
    spare.seed()  # from the operating system
    return spare


def draw_key(generator: torch.Generator | None, device: torch.device) -> torch.Tensor:
    """Draw a new Philox key into device memory. No other draw shares any counter of that key."""
    return torch.randint(2**63 - 1, (1,), generator=generator, device=device)
