"""Two caches: cubins and autotuning results on disk, and convolution weights on the device."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from hashlib import sha256
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from dusknet.errors import DusknetError
from dusknet.formats.cache import get_cache_folder
from dusknet.formats.writing import make_folder, write_atomically
from dusknet.kernels.specs import ConvSpec

_DIGEST_BYTES = 32
_device_weights: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()


def load_or_compute(key: object, suffix: str, compute: Callable[[], bytes]) -> bytes:
    """Return `compute()`, cached on disk by `repr(key)`. An unusable cache is not an error."""
    path = get_cache_folder() / f"{sha256(repr(key).encode()).hexdigest()}{suffix}"
    with suppress(OSError):
        stored = path.read_bytes()
        if sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    result = compute()
    with suppress(DusknetError):
        make_folder(path.parent)
        with write_atomically(path) as file:
            file.write(sha256(result).digest() + result)
    return result


def upload_weights(
    conv: ConvSpec, device: torch.device, arrange: Callable[..., Tensor], *options: Hashable
) -> Tensor:
    """Return `arrange(weight, *options)`, cached so that all batch sizes share one copy."""
    key = conv, device, arrange, options
    if (arranged := _device_weights.get(key)) is None:
        weight = torch.from_numpy(conv.weight).to(device)
        arranged = _device_weights[key] = arrange(weight, *options)
    return arranged
