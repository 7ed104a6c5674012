"""The per-pixel norm and SiLU that precede each convolution in Wan's decoders."""

import torch
from torch import Tensor

from . import _native
from ._runtime import empty_clip_like, expect_tensor, is_traced, is_unrounded, place


def _output(x: Tensor, gamma: Tensor) -> Tensor:
    return empty_clip_like(x, x.shape[1], x.shape[2], torch.float32 if is_unrounded() else x.dtype)


def _norm_silu(x: Tensor, gamma: Tensor) -> Tensor:
    y = _output(x, gamma)
    _native.norm_silu(*place(x), x, gamma, y)
    return y


_op = torch.library.custom_op(
    "convstep::norm_silu", _norm_silu, mutates_args=(), tags=[torch.Tag.needs_fixed_stride_order]
)
_op.register_fake(_output)


def norm_silu(x: Tensor, gamma: Tensor) -> Tensor:
    """silu(x / max(|x|, 1e-12) * sqrt(C) * gamma), with |x| the Euclidean norm of each pixel's channels.

    Args:
        x: (B, C, T, H, W) in bfloat16 or float16, with any strides.
        gamma: (C), in the type of `x` or in float32.
    """
    run = _op if is_traced(x, gamma) else _norm_silu
    expect_tensor("x", x, 5, "(B, C, T, H, W)")
    return run(x, gamma)
