"""Runs descriptions. It knows no family, and is called only with what the guard has passed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._conv3d import causal_conv3d_cache_step
from .._norm import norm_silu
from . import guard, operands
from .descriptions import Block, Conv, Decoder, PixelNorm, Stage
from .hooks import with_weights

Step = Callable[[Conv, Tensor, Tensor | None], Tensor]
"""A family's cache convention. It is called for each convolution in turn, with its input and the residual."""


def _runs_channels_last() -> bool:
    seal = guard.current_seal()
    return seal is not None and seal.channels_last


def _arranged(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d) if _runs_channels_last() else x


def _stock_layout(weight: Tensor) -> torch.memory_format:
    return torch.channels_last_3d if operands.is_channels_last(weight) else torch.contiguous_format


def _layout(weight: Tensor) -> torch.memory_format:
    """Of a convolution's result. Outside a seal it is stock's, since the owner's code may `view` it."""
    seal = guard.current_seal()
    if seal is None:
        return _stock_layout(weight)
    return torch.channels_last_3d if seal.channels_last else torch.contiguous_format


# ---- Layers ----


def convolve(
    conv: Conv,
    x: Tensor,
    cache: Tensor | None = None,
    residual: Tensor | None = None,
    return_cache: bool = False,
) -> tuple[Tensor, Tensor | None]:
    def step(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        module = conv.module
        x, weight, bias = operands.autocast(x, module.weight, module.bias)
        # Under autocast a residual may have another type, and stock's sum then has the wider of the two.
        fuses_sum = residual is None or residual.dtype == x.dtype
        y, cache_out = causal_conv3d_cache_step(
            x.contiguous(memory_format=_layout(weight)),
            None if cache is None else cache.to(x),
            weight,
            bias,
            history=conv.history,
            padding=conv.padding,
            residual=residual if fuses_sum else None,
            return_cache=return_cache,
            math=module._convstep.math,
        )
        return y if residual is None or fuses_sum else y + residual, cache_out

    result: tuple[Tensor, Tensor | None] = with_weights(conv.entered, step, x, residual)
    return result


def uncached(conv: Conv, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """The step of a clip that comes whole."""
    return convolve(conv, x, None, residual)[0]


def convolve_frames(conv: Conv, frames: Tensor) -> Tensor:
    """A 3 x 3 convolution of (N, C, H, W)."""
    module = conv.module
    x, weight, bias = operands.autocast(frames.unsqueeze(2), module.weight.unsqueeze(2), module.bias)
    y, _ = causal_conv3d_cache_step(
        x, None, weight, bias, padding=conv.padding, return_cache=False, math=module._convstep.math
    )
    return y.squeeze(2)


def convolve_pointwise(conv: Conv, x: Tensor) -> Tensor:
    """A 1 x 1 x 1 convolution, by PyTorch. As a matrix product it keeps a channels-last layout."""
    weight, bias = conv.module.weight, conv.module.bias
    if not _runs_channels_last():
        return nn.functional.conv3d(x, weight, bias)
    return nn.functional.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


def _normalize(norm: PixelNorm, x: Tensor, activation: str | None) -> Tensor:
    gamma = norm.module.gamma.flatten()
    return norm_silu(_arranged(x), gamma if gamma.dtype == x.dtype else gamma.float(), activation=activation)


def normalize(norm: PixelNorm, x: Tensor) -> Tensor:
    return _normalize(norm, x, None).to(torch.promote_types(x.dtype, norm.module.gamma.dtype))


def double_frames(frames: Tensor) -> Tensor:
    """Upsamples (N, C, H, W). In channels-last that is one copy, which moves four channels as an int64."""
    count, channels, height, width = frames.shape
    if channels % 4 or not _runs_channels_last():
        return nn.functional.interpolate(frames, scale_factor=2.0, mode="nearest-exact").to(frames.dtype)
    pixels = (
        frames.movedim(1, -1).contiguous().view(-1).view(torch.int64).view(count, height, 1, width, 1, -1)
    )
    doubled = pixels.expand(-1, -1, 2, -1, 2, -1).reshape(count, 2 * height, 2 * width, -1)
    return doubled.view(frames.dtype).movedim(-1, 1)


# ---- Blocks and decoders ----


def _activate(stage: Stage, x: Any) -> Any:
    """All of a stage but its convolution. Callers drop `x` between the two, which lowers the peak memory."""
    norm = stage.fused_norm
    if norm is not None and x.dtype in operands.SERVED_TYPES:
        x = with_weights(norm.entered, lambda x: _normalize(norm, x, "silu"), x)
    else:
        x = stage.activation(stage.norm(x))
    if stage.dropout is not None:
        x = stage.dropout(x)
    return x


def run_block(block: Block, x: Tensor, step: Step = uncached) -> Tensor:
    skipped = x = _arranged(x)
    for stage in block.stages[:-1]:
        x = _activate(stage, x)
        x = step(stage.conv, x, None)
    x = _activate(block.stages[-1], x)
    if block.shortcut is not None:
        skipped = block.shortcut(skipped)
    return step(block.stages[-1].conv, x, skipped)


def run_decoder(decoder: Decoder, x: Tensor, body: Callable[[Tensor], Tensor], step: Step = uncached) -> Any:
    if torch.compiler.is_compiling():
        return NotImplemented  # a seal cannot be traced
    with guard.holding(guard.decoder_seal(decoder.module, decoder.channels_last)):
        x = body(step(decoder.first, _arranged(x), None))
        x = _activate(decoder.last, x)
        x = step(decoder.last.conv, x, None)
    return x.contiguous(memory_format=_stock_layout(decoder.last.conv.module.weight))
