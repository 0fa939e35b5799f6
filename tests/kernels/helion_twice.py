"""`2 * x` in Helion, which autotunes it for each new shape."""

import helion
import helion.language as hl
import torch


@helion.kernel()
def twice(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty(x.size(), dtype=x.dtype, device=x.device)
    for tile in hl.tile(x.size()):
        out[tile] = x[tile] * 2
    return out
