"""Reserving Philox counters from a torch generator, so that no other draw uses them.

aten reserves counters under the generator's lock. Python can only read the offset and then set it,
and a draw that another thread makes between the two would be undone. So the offset is set only in a
process with one thread. Otherwise aten itself is made to move it, and the move is checked. Both
ways give the same counters, so the draws do not depend on which threads exist.
"""

import sys

import torch


def reserve(generator: torch.Generator, device: torch.device, count: int) -> int | None:
    """Reserve `count` counters for each CUDA thread, and return the offset of the first.

    The generator's offset counts random words, of which a counter gives four. Return None if
    another Python thread drew at the same time, since the counters may then be that thread's.
    """
    offset = generator.get_offset()
    if len(sys._current_frames()) == 1:
        generator.set_offset(offset + 4 * count)
        return offset
    _advance(generator, device, count)
    return offset if generator.get_offset() == offset + 4 * count else None


def _advance(generator: torch.Generator, device: torch.device, count: int) -> None:
    """Move the generator's offset by `4 * count`, with the smallest aten draw that does so."""
    if count == 1:
        torch.rand(1, generator=generator, device=device)
    else:  # A permutation of n elements moves it by 4 for its keys, and by n to break their ties.
        torch.randperm(4 * (count - 1), generator=generator, device=device)


def draw_key(generator: torch.Generator | None, device: torch.device) -> torch.Tensor:
    """Draw a new Philox key into device memory. No other draw shares any counter of that key."""
    return torch.randint(2**63 - 1, (1,), generator=generator, device=device)
