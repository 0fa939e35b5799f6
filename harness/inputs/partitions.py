"""The lengths of packed sequences or of experts' shares, and the edge cases among them.

Offsets (`cu_seqlens`), counts and lengths are all made from these lists. They come from Python's
own generator, so a case has the same values on every device.

The `edge_case` argument names an edge case from the lists below. "on_tiles" gives lengths that are
usual tile sizes, and "beside_tiles" lengths that are one off those. Any other name gives random
lengths, which is the plain distribution.
"""

import itertools
import random

# The input distributions, other than the plain one, of parts that add up to a total.
SPLIT_EDGES = ("empty", "one_takes_all", "on_tiles", "beside_tiles")
# Those of lengths that are each limited by a capacity.
LENGTH_EDGES = ("empty", "shortest", "full", "on_tiles", "beside_tiles")
_ON_TILES = (64, 16, 32, 128, 256)
_BESIDE_TILES = (65, 15, 17, 33, 63, 129, 31, 127, 257)


def split(count: int, total: int, edge_case: str, seed: int, minimum: int = 0) -> list[int]:
    """Return `count` lengths of at least `minimum` that add up to `total`.

    For example, `split(5, 200, "empty", 0)` is like `[0, 87, 0, 113, 0]`. With the plain
    distribution, no length is 0 unless the total is too small to avoid that.
    """
    if total < count * minimum or (total and not count):
        raise ValueError(f"{total} cannot be split into {count} parts of at least {minimum}")
    if count <= 1:
        return [total] * count
    rng, lengths = random.Random(seed), [minimum] * count
    if edge_case == "empty":  # every other part, which includes the first
        lengths[1::2] = split(count // 2, total - minimum * (count - count // 2), "", seed, minimum)
    elif edge_case == "one_takes_all":
        lengths[(seed + 1) % count] += total - minimum * count
    elif edge_case in ("on_tiles", "beside_tiles"):
        wanted = itertools.cycle(_ON_TILES if edge_case == "on_tiles" else _BESIDE_TILES)
        remaining = total - minimum * count
        for index in range(count):
            extra = remaining if index == count - 1 else min(next(wanted) - minimum, remaining)
            lengths[index] += extra
            remaining -= extra
    else:
        if total >= count:
            cuts = rng.sample(range(1, total), count - 1)
        else:
            cuts = rng.choices(range(max(total, 1)), k=count - 1)  # the last part is never empty
        lengths = [end - start for start, end in itertools.pairwise([0, *sorted(cuts), total])]
    return lengths


def lengths_up_to(
    count: int, capacity: int, edge_case: str, seed: int, minimum: int = 0
) -> list[int]:
    """Return `count` lengths from `minimum` to `capacity`. Only "empty" gives lengths of 0."""
    if count and capacity < minimum:
        raise ValueError(f"no length from {minimum} on fits a capacity of {capacity}")
    rng, shortest = random.Random(seed), min(max(minimum, 1), capacity)
    if edge_case in ("shortest", "full"):
        return [shortest if edge_case == "shortest" else capacity] * count
    if edge_case in ("on_tiles", "beside_tiles"):
        sizes = _ON_TILES if edge_case == "on_tiles" else _BESIDE_TILES
        fitting = [size for size in sizes if shortest <= size <= capacity] or [capacity]
        return [fitting[index % len(fitting)] for index in range(count)]
    lengths = [rng.randint(shortest, capacity) for _ in range(count)]
    if edge_case == "empty":
        lengths[::2] = [minimum] * len(lengths[::2])
    elif count:  # one is in the last tenth, so that a long case really has a long sequence
        lengths[seed % count] = max(capacity - rng.randint(0, capacity // 10), shortest)
    return lengths
