"""The tile for each kind of problem, family of op, and width of element in bytes.

A kind that lacks an entry takes that of its name less the last word, and a product takes that of
"reduce". Each is the fastest of those timed on an H100 or H200. `plans` fits it to other cards.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    size: int  # elements
    warps: int  # for that size; a larger tile gets more
    rows: int = 0  # 0: the tile spans whole rows, as many as fill it, and at least one
    depth: int = 0  # the columns that one thread folds by itself
    fill: int = 0  # rows are split until each core has this many warps
    lag: float = 0  # tiles a core between the staggered passes


_TILES = {
    ("short", "normalise", 2): Tile(1024, 1),
    ("short", "normalise", 4): Tile(1024, 2),
    ("short", "backward", 2): Tile(1024, 1),
    ("short", "backward", 4): Tile(1024, 2),
    ("short", "reduce", 2): Tile(1024, 1),
    ("short", "reduce", 4): Tile(1024, 1),
    ("short loose", "reduce", 2): Tile(512, 1, rows=16),
    ("short odd", "normalise", 2): Tile(2048, 2, depth=8),
    ("short odd", "normalise", 4): Tile(2048, 2, depth=8),
    ("short odd", "backward", 2): Tile(2048, 2, depth=2),
    ("short odd", "backward", 4): Tile(2048, 2, depth=2),
    ("short odd", "reduce", 2): Tile(2048, 2, depth=32),
    ("short odd", "reduce", 4): Tile(2048, 4, depth=16),
    ("short odd tiny", "reduce", 2): Tile(1024, 2, depth=4),
    ("short odd packed", "normalise", 2): Tile(2048, 2, depth=32),
    ("short odd packed", "normalise", 4): Tile(2048, 4, depth=16),
    ("short odd packed", "backward", 2): Tile(2048, 4, depth=16),
    ("short odd packed", "backward", 4): Tile(2048, 4, depth=16),
    ("short odd packed tiny", "normalise", 2): Tile(1024, 2, depth=4),
    ("medium", "normalise", 2): Tile(2048, 1),
    ("medium", "normalise", 4): Tile(1024, 2),
    ("medium", "backward", 2): Tile(1024, 1),
    ("medium", "backward", 4): Tile(1024, 1),
    ("medium", "reduce", 2): Tile(2048, 1),
    ("medium", "reduce", 4): Tile(1024, 1, rows=1),
    ("medium narrow", "normalise", 4): Tile(1024, 1),
    ("medium narrow", "reduce", 4): Tile(1024, 1),
    ("medium loose", "normalise", 4): Tile(1024, 1),
    ("medium loose", "reduce", 2): Tile(512, 1, rows=2),
    ("medium loose", "reduce", 4): Tile(512, 1, rows=1),
    ("wide", "normalise", 2): Tile(2048, 1),
    ("wide", "normalise", 4): Tile(2048, 1),
    ("wide", "backward", 2): Tile(2048, 1),
    ("wide", "backward", 4): Tile(1024, 1),
    ("wide", "reduce", 2): Tile(4096, 4, rows=1, fill=16),
    ("wide", "reduce", 4): Tile(4096, 4, rows=1, fill=16),
    ("wide loose", "normalise", 2): Tile(2048, 2, rows=1),
    ("wide loose", "backward", 2): Tile(4096, 4, rows=1),
    ("wide loose", "reduce", 2): Tile(1024, 1, rows=1, fill=16),
    ("wide loose", "reduce", 4): Tile(1024, 1, rows=1, fill=16),
    ("wide loose large", "normalise", 2): Tile(4096, 4, rows=1),
    ("wider", "normalise", 2): Tile(16384, 8, rows=1),
    ("wider", "normalise", 4): Tile(1024, 1),
    ("wider", "backward", 2): Tile(1024, 1),
    ("wider", "backward", 4): Tile(16384, 16, rows=1),
    ("wider", "reduce", 2): Tile(8192, 4, rows=1, depth=8, fill=16),
    ("wider", "reduce", 4): Tile(4096, 4, rows=1, fill=32),
    ("wider loose", "normalise", 2): Tile(8192, 8, rows=1),
    ("wider loose", "backward", 4): Tile(8192, 8, rows=1),
    ("long", "normalise", 2): Tile(8192, 4, rows=1, fill=16, lag=5),
    ("long", "normalise", 4): Tile(8192, 4, rows=1, fill=16, lag=2.75),
    ("long", "backward", 2): Tile(8192, 4, rows=1, fill=16, lag=5),
    ("long", "backward", 4): Tile(8192, 4, rows=1, fill=16, lag=2.75),
    ("long", "reduce", 2): Tile(4096, 2, rows=1, fill=16),
    ("long", "reduce", 4): Tile(4096, 4, rows=1, fill=32),
    ("long", "product", 2): Tile(2048, 1, rows=1, fill=16),
    ("long odd", "reduce", 2): Tile(2048, 1, rows=1, fill=16),
    ("few", "normalise", 2): Tile(4096, 4, rows=1, fill=32),
    ("few", "normalise", 4): Tile(2048, 4, rows=1, fill=32),
    ("few", "backward", 2): Tile(2048, 4, rows=1, fill=64),
    ("few", "backward", 4): Tile(4096, 8, rows=1, fill=64),
    ("few", "reduce", 2): Tile(4096, 4, rows=1, fill=32),
    ("few", "reduce", 4): Tile(2048, 4, rows=1, fill=32),
    ("across", "normalise", 2): Tile(4096, 4, rows=64, depth=4, fill=16),
    ("across", "normalise", 4): Tile(4096, 4, rows=32, depth=8, fill=16),
    ("across", "backward", 2): Tile(4096, 4, rows=64, depth=4, fill=16),
    ("across", "backward", 4): Tile(4096, 4, rows=32, depth=8, fill=16),
    ("across", "reduce", 2): Tile(4096, 2, rows=64, depth=8, fill=16),
    ("across", "reduce", 4): Tile(4096, 4, rows=32, depth=8, fill=16),
    ("across", "product", 2): Tile(4096, 4, rows=64, depth=4, fill=16),
    ("across", "product", 4): Tile(2048, 4, rows=32, depth=4, fill=32),
    ("across short", "normalise", 2): Tile(1024, 1, rows=256),
    ("across short", "normalise", 4): Tile(1024, 1, rows=128),
    ("across short", "backward", 2): Tile(2048, 1, rows=256),
    ("across short", "backward", 4): Tile(2048, 1),
    ("across short", "reduce", 2): Tile(1024, 1, rows=256),
    ("across short", "reduce", 4): Tile(512, 1, rows=128),
    ("across short large", "normalise", 2): Tile(4096, 1, rows=128),
    ("across short large", "normalise", 4): Tile(4096, 1, rows=128),
    ("across short large", "backward", 2): Tile(4096, 2, rows=128),
    ("across narrow", "normalise", 2): Tile(16384, 4, rows=64),
    ("across narrow", "normalise", 4): Tile(16384, 4, rows=64),
    ("across narrow", "backward", 2): Tile(16384, 16, rows=64),
    ("across narrow", "backward", 4): Tile(16384, 8, rows=64),
    ("across narrow", "reduce", 2): Tile(2048, 1, rows=64, depth=8),
    ("across narrow", "reduce", 4): Tile(2048, 2, rows=64, depth=8),
    ("across narrow odd", "normalise", 2): Tile(1024, 1, rows=32),
    ("across narrow odd", "normalise", 4): Tile(16384, 16, rows=64),
    ("across narrow odd", "backward", 2): Tile(1024, 1, rows=32),
    ("across narrow odd", "backward", 4): Tile(16384, 16, rows=64),
    ("across narrow odd", "reduce", 2): Tile(1024, 1, rows=32),
    ("across medium", "normalise", 2): Tile(16384, 4),
    ("across medium", "normalise", 4): Tile(32768, 16),
    ("across medium", "backward", 2): Tile(32768, 16),
    ("across medium", "backward", 4): Tile(16384, 16),
    ("across medium", "reduce", 4): Tile(8192, 4, rows=32, depth=16, fill=16),
    ("across odd", "normalise", 2): Tile(2048, 4, rows=128, fill=32),
    ("across odd", "normalise", 4): Tile(2048, 4, rows=128, fill=32),
    ("across odd", "backward", 2): Tile(2048, 4, rows=128, fill=32),
    ("across odd", "backward", 4): Tile(2048, 4, rows=128, fill=32),
    ("across odd", "reduce", 2): Tile(4096, 4, rows=64, depth=4, fill=16),
    ("across odd", "reduce", 4): Tile(8192, 8, rows=32, depth=8, fill=32),
    ("staggered", "normalise", 2): Tile(16384, 4, rows=64, lag=1.25),
    ("staggered", "normalise", 4): Tile(8192, 4, rows=32, lag=0.95),
    ("staggered", "backward", 2): Tile(16384, 8, rows=64, lag=0.8),
    ("staggered", "backward", 4): Tile(8192, 8, rows=32, lag=0.8),
    ("staggered odd", "normalise", 2): Tile(4096, 4, rows=64, lag=2.75),
    ("staggered odd", "normalise", 4): Tile(4096, 4, rows=64, lag=1.4),
    ("staggered odd", "backward", 2): Tile(8192, 8, rows=64, lag=1.4),
    ("staggered odd", "backward", 4): Tile(4096, 4, rows=64, lag=1.4),
}


def tile_for(kind: str, family: str, multiplies: bool, element_bytes: int) -> Tile:
    words, width = kind.split(), 2 if element_bytes <= 2 else 4
    kinds = (" ".join(words[:count]) for count in range(len(words), 0, -1))
    families = ("product", family) if multiplies else (family,)
    keys = ((each, name, width) for each in kinds for name in families)
    return next(_TILES[key] for key in keys if key in _TILES)
