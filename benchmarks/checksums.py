"""A checksum of a tensor's bits, computed on its device."""

import functools

import torch

CHUNK = 2**24
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MIXER = 0x2545F4914F6CDD1D


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.itemsize])


@functools.cache
def _weights(length: int, device: torch.device) -> torch.Tensor:
    """Odd, so that a change in any one element changes the sum."""
    weights = torch.arange(1, length + 1, device=device) * _MIXER
    return (weights ^ (weights >> 29)) * _MIXER | 1


def checksum(tensor: torch.Tensor) -> str:
    """For a dense tensor in any layout. Integer sums wrap round, so their order doesn't matter."""
    flat = bits(tensor).as_strided((tensor.numel(),), (1,))
    weights = _weights(CHUNK if tensor.is_cuda else 2**12, tensor.device)
    total = weights.new_zeros(())
    for chunk in flat.split(len(weights)):
        total = total * _MIXER + (chunk * weights[: len(chunk)]).sum()
    return f"{int(total) % 2**64:016x}"
