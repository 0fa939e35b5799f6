"""The axes of a panel."""

from typing import Any

from matplotlib import ticker


class _LogTicks(ticker.LogLocator):
    """Powers of ten; and plain steps, where there would be fewer than two of those."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        powers = super().tick_values(vmin, vmax)
        if sum(vmin <= power <= vmax for power in powers) > 1:
            return powers
        return [tick for tick in ticker.MaxNLocator(4).tick_values(vmin, vmax) if tick > 0]


def label_axes(panel: Any, log_y: bool) -> None:
    """Across is always logarithmic, and written as 10k or 1G."""
    panel.set(xscale="log", yscale="log" if log_y else "linear")
    panel.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    for axis in (panel.xaxis, panel.yaxis) if log_y else (panel.xaxis,):
        axis.set_major_locator(_LogTicks(numticks=6))
        axis.set_minor_locator(ticker.NullLocator())
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
