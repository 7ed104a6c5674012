"""The per-pixel norm and SiLU that precede each convolution in Wan's decoders."""

import torch
from torch import Tensor

from . import _native
from ._conv1d import ACTIVATIONS
from ._rehearsal import rehearsal
from ._runtime import choose, empty_clip_like, expect_tensor, is_traced, is_unrounded, launch


def _norm_silu(x: Tensor, gamma: Tensor, silu: bool) -> Tensor:
    y = empty_clip_like(x, x.shape, torch.float32 if is_unrounded() else x.dtype)
    launch(_native.norm_silu, x, gamma, y, silu)
    return y


_op = torch.library.custom_op(
    "convstep::norm_silu", _norm_silu, mutates_args=(), tags=[torch.Tag.needs_fixed_stride_order]
)
_op.register_fake(rehearsal(_norm_silu))


def norm_silu(x: Tensor, gamma: Tensor, *, activation: str | None = "silu") -> Tensor:
    """silu(x / max(|x|, 1e-12) * sqrt(C) * gamma), with |x| the Euclidean norm of each pixel's channels.

    Args:
        x: (B, C, T, H, W) in bfloat16 or float16, with any strides.
        gamma: (C), in the type of `x` or in float32.
        activation: "silu" or "swish"; None for the norm alone.
    """
    run = _op if is_traced(x, gamma) else _norm_silu
    expect_tensor("x", x, 5, "(B, C, T, H, W)")
    return run(x, gamma, choose("activation", activation, ACTIVATIONS))
