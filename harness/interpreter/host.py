"""Code that names a card, run with tensors that are not on one."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def _is_card(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).startswith(("cuda", "npu"))


class OnTheHost(TorchFunctionMode):
    """Sends `device="cuda"`, `.to("cuda")` and `.cuda()` to `device`."""

    def __init__(self, device: str = "cpu") -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1 and _is_card(args[1]):
            args = (args[0], self._device, *args[2:])
        if _is_card(kwargs.get("device")):
            kwargs = {**kwargs, "device": self._device}
        return func(*args, **kwargs)
