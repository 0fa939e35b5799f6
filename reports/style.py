"""The colours, markers and settings that all plots share."""

from typing import Any

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "os^Dv<>PXh"
LOG_RANGE = (1e-4, 1e4)  # Ratios are clipped to this, so that 0 and infinity can be drawn.
STYLE: Any = {"text.parse_math": False, "font.size": 9}
