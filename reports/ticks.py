"""The scales and ticks of a plot's axes."""

from typing import Any

from matplotlib import ticker


class _LogTicks(ticker.LogLocator):
    """Puts ticks at powers of ten, or at even steps if fewer than two powers are in range."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        powers = super().tick_values(vmin, vmax)
        if sum(vmin <= power <= vmax for power in powers) > 1:
            return powers
        return [tick for tick in ticker.MaxNLocator(4).tick_values(vmin, vmax) if tick > 0]


def label_axes(axes: Any, log_y: bool) -> None:
    """Set the scales and ticks. The x axis is always logarithmic, with labels such as 10k or 1G."""
    axes.set(xscale="log", yscale="log" if log_y else "linear")
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    for axis in (axes.xaxis, axes.yaxis) if log_y else (axes.xaxis,):
        axis.set_major_locator(_LogTicks(numticks=6))
        axis.set_minor_locator(ticker.NullLocator())
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
