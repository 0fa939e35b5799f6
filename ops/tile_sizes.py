"""The tile for each shape of problem, family of op, and width of element in bytes.

Each is the fastest of the few that were timed on an H200. `plans` fits it to other cards.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    size: int  # elements
    warps: int  # for that size; a larger tile gets more
    rows: int = 0  # 0: the tile spans whole rows, as many as fill it, and at least one
    depth: int = 0  # the columns that one thread folds by itself
    fill: int = 0  # rows are split until each core has this many warps
    lag: int = 0  # tiles a core between the staggered passes


TILES = {
    ("short", "normalise", 2): Tile(1024, 1),
    ("short", "normalise", 4): Tile(1024, 2),
    ("short", "backward", 2): Tile(1024, 1),
    ("short", "backward", 4): Tile(1024, 2),
    ("short", "reduce", 2): Tile(1024, 1),
    ("short", "reduce", 4): Tile(1024, 1),
    ("short odd", "normalise", 2): Tile(2048, 2, depth=8),
    ("short odd", "normalise", 4): Tile(2048, 2, depth=8),
    ("short odd", "backward", 2): Tile(2048, 2, depth=2),
    ("short odd", "backward", 4): Tile(2048, 2, depth=2),
    ("short odd", "reduce", 2): Tile(2048, 2, depth=16),
    ("short odd", "reduce", 4): Tile(2048, 2, depth=16),
    ("medium", "normalise", 2): Tile(2048, 1),
    ("medium", "normalise", 4): Tile(1024, 2),
    ("medium", "backward", 2): Tile(1024, 1),
    ("medium", "backward", 4): Tile(1024, 1),
    ("medium", "reduce", 2): Tile(2048, 1),
    ("medium", "reduce", 4): Tile(1024, 1, rows=1),
    ("medium loose", "normalise", 2): Tile(512, 1, rows=1),
    ("medium loose", "normalise", 4): Tile(1024, 1),
    ("medium loose", "backward", 2): Tile(1024, 1),
    ("medium loose", "backward", 4): Tile(1024, 1),
    ("medium loose", "reduce", 2): Tile(1024, 1, rows=1),
    ("medium loose", "reduce", 4): Tile(512, 1, rows=1),
    ("wide", "normalise", 2): Tile(2048, 1),
    ("wide", "normalise", 4): Tile(1024, 1),
    ("wide", "backward", 2): Tile(1024, 1),
    ("wide", "backward", 4): Tile(1024, 1),
    ("wide", "reduce", 2): Tile(4096, 4, rows=1, fill=16),
    ("wide", "reduce", 4): Tile(4096, 4, rows=1, fill=16),
    ("wide loose", "normalise", 2): Tile(2048, 2, rows=1),
    ("wide loose", "normalise", 4): Tile(4096, 4, rows=1),
    ("wide loose", "backward", 2): Tile(2048, 2, rows=1),
    ("wide loose", "backward", 4): Tile(1024, 1),
    ("wide loose", "reduce", 2): Tile(1024, 1, rows=1, fill=16),
    ("wide loose", "reduce", 4): Tile(1024, 1, rows=1, fill=16),
    ("wider", "normalise", 2): Tile(16384, 8, rows=1),
    ("wider", "normalise", 4): Tile(1024, 1),
    ("wider", "backward", 2): Tile(1024, 1),
    ("wider", "backward", 4): Tile(16384, 16, rows=1),
    ("wider", "reduce", 2): Tile(8192, 4, rows=1, depth=8, fill=16),
    ("wider", "reduce", 4): Tile(4096, 4, rows=1, fill=32),
    ("long", "normalise", 2): Tile(8192, 4, rows=1, fill=16, lag=5),
    ("long", "normalise", 4): Tile(8192, 8, rows=1, fill=16, lag=3),
    ("long", "backward", 2): Tile(8192, 4, rows=1, fill=16, lag=5),
    ("long", "backward", 4): Tile(8192, 8, rows=1, fill=16, lag=3),
    ("long", "reduce", 2): Tile(8192, 4, rows=1, depth=8, fill=16),
    ("long", "reduce", 4): Tile(4096, 4, rows=1, fill=32),
    ("long odd", "normalise", 2): Tile(8192, 4, rows=1, fill=16, lag=5),
    ("long odd", "normalise", 4): Tile(8192, 4, rows=1, fill=16, lag=4),
    ("long odd", "backward", 2): Tile(8192, 4, rows=1, fill=16, lag=5),
    ("long odd", "backward", 4): Tile(8192, 8, rows=1, fill=16, lag=3),
    ("long odd", "reduce", 2): Tile(2048, 1, rows=1, fill=16),
    ("long odd", "reduce", 4): Tile(4096, 4, rows=1, fill=16),
    ("few", "normalise", 2): Tile(8192, 8, rows=1, fill=32),
    ("few", "normalise", 4): Tile(2048, 4, rows=1, fill=64),
    ("few", "backward", 2): Tile(2048, 4, rows=1, fill=64),
    ("few", "backward", 4): Tile(4096, 8, rows=1, fill=64),
    ("few", "reduce", 2): Tile(4096, 4, rows=1, fill=32),
    ("few", "reduce", 4): Tile(2048, 1, rows=1, fill=16),
    ("across short", "normalise", 2): Tile(1024, 1, rows=256),
    ("across short", "normalise", 4): Tile(1024, 1, rows=128),
    ("across short", "backward", 2): Tile(2048, 1, rows=256),
    ("across short", "backward", 4): Tile(2048, 1),
    ("across short", "reduce", 2): Tile(1024, 1, rows=256),
    ("across short", "reduce", 4): Tile(512, 1, rows=128),
    ("across", "normalise", 2): Tile(8192, 8, rows=32, depth=4, fill=16),
    ("across", "normalise", 4): Tile(32768, 16),
    ("across", "backward", 2): Tile(16384, 16, rows=64, depth=4, fill=16),
    ("across", "backward", 4): Tile(16384, 16),
    ("across", "reduce", 2): Tile(4096, 4, rows=64, depth=4, fill=16),
    ("across", "reduce", 4): Tile(8192, 4, rows=32, depth=16, fill=16),
    ("across long", "normalise", 2): Tile(16384, 8, rows=64, depth=8, fill=16),
    ("across long", "normalise", 4): Tile(4096, 4, rows=32, depth=8, fill=16),
    ("across long", "backward", 2): Tile(16384, 16, rows=64, depth=4, fill=32),
    ("across long", "backward", 4): Tile(16384, 16, rows=32, depth=8, fill=32),
    ("across long", "reduce", 2): Tile(4096, 4, rows=64, depth=4, fill=16),
    ("across long", "reduce", 4): Tile(8192, 8, rows=32, depth=8, fill=32),
}

# Where a product was faster with another tile than `logsumexp`.
PRODUCT_TILES = {("long", "reduce", 2): Tile(2048, 1, rows=1, fill=16)}
