"""The launchers of conv_vec8.cu: depthwise convolution, and the epilogue that follows cuDNN."""

from collections.abc import Callable
from ctypes import Structure, c_int, c_void_p

import torch
import torch.nn.functional as F
from torch import Tensor

from dusknet.kernels.buffers import WORD, Launch, round_up
from dusknet.kernels.cuda import driver
from dusknet.kernels.cuda.cache import upload_weights
from dusknet.kernels.cuda.epilogue import Epilogue, EpilogueArgs
from dusknet.kernels.cuda.structs import VEC8, Buffer, Divisor, make_grid
from dusknet.kernels.specs import ConvSpec


class _ConvArgs(Structure):
    _fields_ = (
        *(("epilogue", EpilogueArgs), ("input", Buffer), ("weights", c_void_p), ("vec8s", Divisor)),
        *((name, c_int) for name in ("height", "width", "stride_y", "stride_x", "padding")),
    )


def convolve_depthwise(conv: ConvSpec, x: Tensor, epilogue: Epilogue) -> Launch:
    weights = upload_weights(conv, x.device, _arrange_depthwise)
    args = _ConvArgs(epilogue.args, Buffer.from_tensor(x), weights.data_ptr())
    args.height, args.width = x.shape[2:]
    args.stride_y, args.stride_x = conv.stride
    args.padding = conv.padding
    call = _bind(args, epilogue, conv.size, x.device)
    return Launch("CUDA depthwise", call, [weights, *epilogue.constants])


def convolve_cudnn(conv: ConvSpec, x: Tensor, epilogue: Epilogue) -> Launch:
    weights = upload_weights(conv, x.device, _arrange_for_cudnn, x.dtype)
    args = _ConvArgs(epilogue.args)
    run_epilogue = _bind(args, epilogue, 0, x.device)

    def call() -> None:
        sums = F.conv2d(x, weights, None, conv.stride, conv.padding)
        sums = sums.contiguous(memory_format=torch.channels_last)
        args.input = Buffer.from_tensor(sums)
        run_epilogue()

    return Launch("cuDNN, then CUDA", call, epilogue.constants)


def _bind(
    args: _ConvArgs, epilogue: Epilogue, size: int, device: torch.device
) -> Callable[[], None]:
    # If the output is packed bits, add threads to clear the unused bits of each pixel's last word.
    filters = round_up(epilogue.args.filters, WORD if epilogue.definitions["WRITES_BITS"] else VEC8)
    args.vec8s = Divisor(filters // VEC8)
    grid = make_grid(epilogue.args.pixels.count * args.vec8s.value)
    definitions = epilogue.define_macros(filters) | {"SIZE": size}
    return driver.bind("conv_vec8.cu:convolve", definitions, device, *grid, args, pdl=True)


def _arrange_depthwise(weight: Tensor) -> Tensor:
    padded = F.pad(weight.flatten(1), (0, 0, 0, -len(weight) % WORD))
    dtype = torch.float32 if weight.is_floating_point() else torch.int32
    return padded.to(dtype).unflatten(0, (-1, VEC8)).mT.contiguous()


def _arrange_for_cudnn(weight: Tensor, dtype: torch.dtype) -> Tensor:
    padded = F.pad(weight, (0, 0) * 3 + (0, -len(weight) % VEC8))
    return padded.to(dtype).permute(0, 3, 1, 2)
