"""Copies to the device that overlap its work."""

import torch
from torch import Tensor


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def stage(self, tensors: list[Tensor]) -> list[Tensor]:
        """Pin the tensors, without which a copy would block. Any thread may call this."""
        return [tensor.pin_memory() for tensor in tensors] if self._stream else tensors

    def upload(self, staged: list[Tensor]) -> list[Tensor]:
        if self._stream is None:
            return [tensor.to(self._device) for tensor in staged]
        computing = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            uploaded = [tensor.to(self._device, non_blocking=True) for tensor in staged]
        computing.wait_stream(self._stream)
        for tensor in uploaded:
            tensor.record_stream(computing)
        return uploaded
