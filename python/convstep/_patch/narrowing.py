"""When a convolution of an fp32 model may take its input in fp16.

On CUDA that has TF32's precision at twice its rate, and halves the input and its cache. It lacks only the
range. So it is used after a per-pixel norm, whose gain bounds the result whatever the activations are. The
residual stream stays fp32.
"""

import torch
from torch import Tensor

from .._runtime import is_recorded
from . import guard, operands
from .descriptions import Conv, PixelNorm, Stage
from .hooks import hooks_of

_FP16 = torch.finfo(torch.float16)
_LEAST_GAIN = 2.0**-9  # the results of a smaller gain begin to lose bits as fp16 denormals


def _is_quicker(x: Tensor) -> bool:
    """Not while a CUDA graph is captured, since `_is_in_range` waits for the device."""
    return x.is_cuda and not torch.cuda.is_current_stream_capturing()


def _is_in_range(gamma: Tensor, weight: Tensor) -> bool:
    """No value can overflow, and no filter relies on channels that are too faint."""
    gains = gamma.flatten().abs().float()
    largest = gains.max() * len(gains) ** 0.5
    sizes = torch.linalg.vector_norm(weight, float("inf"), dim=(2, 3, 4))  # (Cout, Cin)
    is_loud = (sizes * gains).amax(1) >= sizes.amax(1) * _LEAST_GAIN
    return bool((largest < _FP16.max) & is_loud.all())


def may_narrow(stage: Stage, x: Tensor) -> bool:
    """Decided once for an encode or a decode, whose caches become fp16 too. The owner must not see them."""
    norm, conv, seal = stage.fused_norm, stage.conv, guard.current_seal()
    if x.dtype != torch.float32 or seal is None or not seal.hides_caches or not _is_quicker(x):
        return False
    if conv.module not in seal.narrows:
        seal.narrows[conv.module] = (
            isinstance(norm, PixelNorm)
            and norm.epsilon is None
            and conv.dtype == torch.float32
            and operands.autocast_type(x) in (None, torch.float32)  # Wan's wrappers default to the latter
            and not is_recorded()
            # Offloaded parameters exist only while their module runs.
            and not any(map(hooks_of, (*norm.entered, *conv.entered)))
            and _is_in_range(norm.module.gamma, conv.module.weight)
        )
    return seal.narrows[conv.module]


def is_narrowed(conv: Conv, x: Tensor) -> bool:
    """Whether `x` is the fp16 input that `may_narrow` has allowed this convolution."""
    if (x.dtype, conv.dtype) != (torch.float16, torch.float32):
        return False
    seal = guard.current_seal()
    return seal is not None and seal.narrows.get(conv.module, False)
