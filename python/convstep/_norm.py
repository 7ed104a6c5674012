"""The norms, with SiLU, that precede each convolution in a video autoencoder."""

import numbers

import torch
from torch import Tensor

from . import _native
from ._conv1d import ACTIVATIONS
from ._rehearsal import rehearsal
from ._runtime import choose, empty_clip_like, expect_tensor, is_traced, is_unrounded, launch, workspace_on


def _result_type(x: Tensor) -> torch.dtype:
    return torch.float32 if is_unrounded() else x.dtype


def _norm_silu(
    x: Tensor, gamma: Tensor | None, silu: bool, beta: Tensor | None = None, epsilon: float | None = None
) -> Tensor:
    return norm_silu_as(_result_type(x), x, gamma, beta, epsilon=epsilon, silu=silu)


def norm_silu_as(
    dtype: torch.dtype,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None = None,
    *,
    epsilon: float | None = None,
    silu: bool = True,
) -> Tensor:
    """For the patch, which feeds a float16 convolution from a float32 `x`. It cannot be traced."""
    y = empty_clip_like(x, x.shape, dtype)
    launch(_native.norm_silu, x, gamma, beta, y, silu, epsilon is not None, epsilon or 0.0)
    return y


def _group_norm_silu(
    x: Tensor,
    groups: int,
    gamma: Tensor | None,
    beta: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    epsilon: float,
    per_frame: bool,
    silu: bool,
) -> Tensor:
    y = empty_clip_like(x, x.shape, _result_type(x))
    launch(
        _native.group_norm_silu,
        x,
        gamma,
        beta,
        scale,
        shift,
        y,
        groups,
        epsilon,
        per_frame,
        silu,
        workspace_on(x),
    )
    return y


_TAGS = [torch.Tag.needs_fixed_stride_order]
_norm_op = torch.library.custom_op("convstep::norm_silu", _norm_silu, mutates_args=(), tags=_TAGS)
_norm_op.register_fake(rehearsal(_norm_silu))
_group_norm_op = torch.library.custom_op(
    "convstep::group_norm_silu", _group_norm_silu, mutates_args=(), tags=_TAGS
)
_group_norm_op.register_fake(rehearsal(_group_norm_silu))


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real, torch.SymFloat)):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a number")
    return float(value)


def norm_silu(
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None = None,
    *,
    epsilon: float | None = None,
    activation: str | None = "silu",
) -> Tensor:
    """silu(norm(x) * gamma + beta), with the RMS norm of each pixel's channels. The result has x's layout.

    Args:
        x: (B, C, T, H, W) in bfloat16, float16 or float32, with any strides.
        gamma, beta: (C) or (B, C), in the type of `x` or in float32; or None.
        epsilon: None for Wan's x / max(|x|, 1e-12) * sqrt(C). Else LTX's x * rsqrt(mean(x^2) + epsilon).
        activation: "silu" or "swish"; None for the norm alone.
    """
    run = _norm_op if is_traced(x, gamma, beta) else _norm_silu
    expect_tensor("x", x, 5, "(B, C, T, H, W)")
    silu = choose("activation", activation, ACTIVATIONS)
    return run(x, gamma, silu, beta, None if epsilon is None else _number("epsilon", epsilon))


def group_norm_silu(
    x: Tensor,
    groups: int,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    per_frame: bool = False,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: str | None = "silu",
) -> Tensor:
    """silu((group_norm(x) * gamma + beta) * scale + shift), rounded once. The result has x's layout.

    Args:
        x: (B, C, T, H, W) in bfloat16, float16 or float32, with any strides.
        groups: a divisor of C.
        gamma, beta: (C) or (B, C), in the type of `x` or in float32.
        per_frame: take the statistics of each frame alone.
        scale, shift: both or neither, as (B, C, T or 1, h, w) in the type of `x`. H and W are multiples
            of h and w. They are read as if upsampled by nearest neighbour, and quickest in x's layout.
        activation: "silu" or "swish"; None for the norm alone.
    """
    run = _group_norm_op if is_traced(x, gamma, beta, scale, shift) else _group_norm_silu
    expect_tensor("x", x, 5, "(B, C, T, H, W)")
    if isinstance(groups, bool) or not isinstance(groups, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"groups is a {type(groups).__name__}, expected an int")
    per_frame = choose("per_frame", per_frame, {False: False, True: True})
    silu = choose("activation", activation, ACTIVATIONS)
    return run(x, int(groups), gamma, beta, scale, shift, _number("epsilon", epsilon), per_frame, silu)
