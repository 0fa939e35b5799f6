"""Comparing tensors bit by bit, so that NaN equals itself and known fill bytes are recognised."""

import hashlib
from collections.abc import Iterable

import torch

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the tensor as integers of the same width."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(bits_of(a), bits_of(b).to(a.device))


def holds(tensor: torch.Tensor, *fill_bytes: int) -> torch.Tensor:
    """Return a mask of the elements whose bytes all equal one of the `fill_bytes`."""
    size, mask = tensor.itemsize, None
    for byte in fill_bytes:
        same = bits_of(tensor) == int.from_bytes(bytes([byte]) * size, "little", signed=size > 1)
        mask = same if mask is None else mask.logical_or_(same)
    return torch.zeros_like(tensor, dtype=torch.bool) if mask is None else mask


def exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy with the same bits. `clone` would turn a bool's byte of 255 into 1."""
    return bits_of(tensor.detach()).clone().view(tensor.dtype)


def other_bits(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return a mask of the elements whose bits differ. All NaNs count as equal."""
    differs = bits_of(a) != bits_of(b)
    return differs & ~(a.isnan() & b.isnan()) if a.is_floating_point() else differs


def digest_of(results: Iterable[object]) -> str:
    """Return a short hash of the bits of the dense tensors among the results."""
    digest = hashlib.blake2b(digest_size=8)
    for result in results:
        if isinstance(result, torch.Tensor) and result.layout == torch.strided:
            elements = result.detach().resolve_conj().resolve_neg().cpu().flatten().contiguous()
            digest.update(elements.view(torch.uint8).numpy() if elements.numel() else b"")
    return digest.hexdigest()
