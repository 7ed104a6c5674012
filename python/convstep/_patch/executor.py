"""Runs descriptions. It knows no family, and is called only with what the guard has passed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._conv3d import causal_conv3d_cache_step
from .._norm import group_norm_silu, norm_silu, norm_silu_as
from . import bands, guard, narrowing, operands, resampling, steps
from .descriptions import Block, Coder, Conv, Decoder, Norm, Padded, PixelNorm, Stage
from .hooks import with_weights

Step = Callable[[Conv, Tensor, Tensor | None], Tensor]
"""A family's cache convention. It is called for each convolution in turn, with its input and the residual."""
Modulate = Callable[[Stage, Tensor], tuple[Tensor, Tensor]]
"""Called for each fused norm in turn, with its input. It gives the scale and the shift of the norm's result:
(B, C) for a per-pixel norm, and for a GroupNorm what `group_norm_silu` takes."""


def _arranged(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d) if guard.is_channels_last() else x


def _stock_layout(weight: Tensor) -> torch.memory_format:
    return torch.channels_last_3d if operands.is_channels_last(weight) else torch.contiguous_format


def _layout(weight: Tensor) -> torch.memory_format:
    """Of a convolution's result. Outside a seal it is stock's, since the owner's code may `view` it."""
    seal = guard.current_seal()
    if seal is None:
        return _stock_layout(weight)
    return torch.channels_last_3d if seal.channels_last else torch.contiguous_format


# ---- Layers ----


def _weights(module: Any, phases: int) -> tuple[Tensor, Tensor | None]:
    weight, bias = module.weight, module.bias
    if phases == 1:
        return weight, bias
    return resampling.by_phase(weight, phases), None if bias is None else resampling.by_phase(bias, phases)


def _laid_out_step(
    conv: Conv,
    x: Tensor,
    cache: Tensor | None,
    filter: steps.Filter,
    residual: Tensor | None,
    return_cache: bool,
) -> tuple[Tensor, Tensor | None]:
    layout = _layout(filter.weight)
    # Channels-last pixels of three or twelve channels are unaligned, so a kernel would have to gather them.
    if x.shape[1] % 8 == 0:
        x = x.contiguous(memory_format=layout)
    elif x.stride(-1) != 1:
        x = x.contiguous()
    if x.shape[1] % 8 == 0 and not conv.is_centred:
        return causal_conv3d_cache_step(
            x,
            cache,
            filter.weight,
            filter.bias,
            history=filter.history,
            padding=filter.padding,
            residual=residual,
            return_cache=return_cache,
            math=filter.math,
        )
    batch, channels, frames, height, width = x.shape
    size = (batch, filter.weight.shape[0], frames, height, width)
    y = torch.empty(size, dtype=filter.weight.dtype, device=x.device, memory_format=layout)
    cache_out = x.new_empty(batch, channels, 2, height, width) if return_cache else None
    if conv.is_centred:
        steps.centred(y, x, filter, residual)
    else:
        steps.causal(y, x, cache, filter, residual, cache_out)
    return y, cache_out


def convolve(
    conv: Conv,
    x: Tensor,
    cache: Tensor | None = None,
    residual: Tensor | None = None,
    return_cache: bool = False,
    phases: int = 1,
) -> tuple[Tensor, Tensor | None]:
    """With `phases`, the result's channels are in `resampling.spread`'s order, by sorting the filters."""

    def step(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor | None]:
        module = conv.module
        weight, bias = _weights(module, phases)
        if not narrowing.is_narrowed(conv, x):
            x, weight, bias = operands.autocast(x, weight, bias)
        filter = steps.Filter(weight, bias, conv.history, (conv.padding, conv.padding), module._convstep.math)
        # Under autocast a residual may have another type, and stock's sum then has the wider of the two.
        fuses_sum = residual is None or residual.dtype == weight.dtype
        history = None if cache is None else cache.to(x)
        y, cache_out = _laid_out_step(conv, x, history, filter, residual if fuses_sum else None, return_cache)
        return y if residual is None or fuses_sum else y + residual, cache_out

    bands.refresh(x)
    result: tuple[Tensor, Tensor | None] = with_weights(conv.entered, step, x, residual)
    return result


def uncached(conv: Conv, x: Tensor, residual: Tensor | None = None) -> Tensor:
    """The step of a clip that comes whole."""
    return convolve(conv, x, None, residual)[0]


def convolve_whole(layer: Conv | Padded, x: Tensor) -> Any:
    """For a padding module, whichever convolution it has."""
    if isinstance(layer, Conv):
        return uncached(layer, x)
    if not guard.is_channels_last():
        return NotImplemented
    return layer.module.conv(resampling.pad_with_edges(x, layer.sides))


def convolve_frames(conv: Conv, frames: Tensor) -> Tensor:
    """A 3 x 3 convolution of (N, C, H, W)."""
    module = conv.module
    bands.refresh(frames)
    x, weight, bias = operands.autocast(frames.unsqueeze(2), module.weight.unsqueeze(2), module.bias)
    y, _ = causal_conv3d_cache_step(
        x, None, weight, bias, padding=conv.padding, return_cache=False, math=module._convstep.math
    )
    return y.squeeze(2)


def halve_frames(conv: Conv, frames: Tensor) -> Tensor:
    """PyTorch's 3 x 3 convolution of stride 2, on (N, C, H, W) with zeros below and to the right.

    PyTorch can only pad both sides alike. Two zeros on each give the wanted outputs from the second row and
    column on, and save a padded copy.
    """

    def halve(x: Tensor) -> Tensor:
        x, weight, bias = operands.autocast(x, conv.module.weight, conv.module.bias)
        # PyTorch sees channels-last only if all strides fit, even that of a batch of one. So reset them.
        x = x.movedim(1, -1).flatten().view(len(x), *x.shape[2:], -1).movedim(-1, 1)
        y = nn.functional.conv2d(x, weight, None, stride=2, padding=2)
        y = y[:, :, 1 : 1 + x.shape[2] // 2, 1 : 1 + x.shape[3] // 2]
        return y if bias is None else y + bias[:, None, None]

    result: Tensor = with_weights(conv.entered, halve, frames)
    return result


def project(module: Any, x: Tensor, phases: int = 1) -> Tensor:
    """Multiplies each pixel by the matrix of an nn.Linear or a 1 x 1 x 1 convolution. Channels-last."""
    weight, bias = _weights(module, phases)
    pixels = x.movedim(1, -1).contiguous()  # or PyTorch adds the bias in a pass of its own
    return nn.functional.linear(pixels, weight.flatten(1), bias).movedim(-1, 1)


def convolve_pointwise(conv: Conv, x: Tensor) -> Tensor:
    if guard.is_channels_last():
        return project(conv.module, x)
    return nn.functional.conv3d(x, conv.module.weight, conv.module.bias)


def _gain(values: Tensor | None, x: Tensor) -> Tensor | None:
    """In a type that a norm of `x` takes."""
    return (
        None if values is None else values.to(x.device, x.dtype if values.dtype == x.dtype else torch.float32)
    )


def _normalize(
    norm: Norm, x: Tensor, activation: str | None, modulation: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    module, x = norm.module, _arranged(x)
    scale, shift = modulation or (None, None)
    if isinstance(norm, PixelNorm):
        gamma = module.gamma.flatten() if norm.epsilon is None else scale
        return norm_silu(x, _gain(gamma, x), _gain(shift, x), epsilon=norm.epsilon, activation=activation)
    return group_norm_silu(
        x,
        module.num_groups,
        _gain(module.weight, x),
        _gain(module.bias, x),
        epsilon=module.eps,
        per_frame=norm.per_frame,
        scale=None if scale is None else scale.to(x.dtype),
        shift=None if shift is None else shift.to(x.dtype),
        activation=activation,
    )


def normalize(norm: Norm, x: Tensor, modulation: tuple[Tensor, Tensor] | None = None) -> Tensor:
    y: Tensor = with_weights(norm.entered, lambda x: _normalize(norm, x, None, modulation), x)
    if isinstance(norm, PixelNorm) and norm.epsilon is None:
        return y.to(torch.promote_types(x.dtype, norm.module.gamma.dtype))
    return y


def double_frames(frames: Tensor) -> Tensor:
    """Upsamples (N, C, H, W)."""
    if not guard.is_channels_last():
        return nn.functional.interpolate(frames, scale_factor=2.0, mode="nearest-exact").to(frames.dtype)
    return resampling.repeat(frames.unsqueeze(2), (1, 2, 2)).squeeze(2)


# ---- Blocks and coders ----


def _activate(stage: Stage, x: Any, modulate: Modulate | None = None) -> Any:
    """All of a stage but its convolution. Callers drop `x` between the two, which lowers the peak memory."""
    if (norm := stage.fused_norm) is None:
        x = stage.activation(stage.norm(x))
    elif narrowing.may_narrow(stage, x):
        x = norm_silu_as(torch.float16, _arranged(x), _gain(norm.module.gamma.flatten(), x))
    else:
        x = with_weights(
            norm.entered,
            lambda x: _normalize(norm, x, "silu", None if modulate is None else modulate(stage, x)),
            x,
        )
    if stage.dropout is not None:
        x = stage.dropout(x)
    return x


def run_block(block: Block, x: Tensor, step: Step = uncached, modulate: Modulate | None = None) -> Tensor:
    skipped = x = _arranged(x)
    for stage in block.stages[:-1]:
        x = _activate(stage, x, modulate)
        x = step(stage.conv, x, None)
    x = _activate(block.stages[-1], x, modulate)
    if block.shortcut is not None:
        skipped = block.shortcut(skipped)
    return step(block.stages[-1].conv, x, skipped)


def run_decoder(decoder: Decoder, x: Tensor, body: Callable[[Tensor], Tensor], step: Step = uncached) -> Any:
    if torch.compiler.is_compiling():
        return NotImplemented  # a seal cannot be traced
    with guard.holding(guard.coder_seal(decoder.module)):
        x = body(step(decoder.first, x, None))
        x = _activate(decoder.last, x)
        x = bands.join(step(decoder.last.conv, x, None))
    return x.contiguous(memory_format=_stock_layout(decoder.last.conv.module.weight))


def run_coder(coder: Coder, forward: Callable[[], Any]) -> Any:
    """`forward` gives a clip, or a clip and its caches."""
    if torch.compiler.is_compiling():
        return NotImplemented
    with guard.holding(guard.coder_seal(coder.module)):
        result = forward()
    if coder.last is None or operands.is_channels_last(coder.last.weight):
        return result
    return result.contiguous() if isinstance(result, Tensor) else (result[0].contiguous(), *result[1:])
