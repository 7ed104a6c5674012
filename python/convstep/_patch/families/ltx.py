"""LTX-Video in diffusers, 0.9 and later. A coder takes a clip whole.

A convolution is causal or centred in time. Here it says which itself, but in LTX-2 each call does, so the
functions that the two families share take `causal`, and None leaves it to the layer.
"""

from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from .. import describe, executor, layers, operands, resampling
from ..descriptions import Block, Coder, Conv, Family, Padded, PixelNorm, Resampler, Rule, Stage, Trial
from .common import BLOCK, DECODER, DOWNSAMPLING, POINTWISE, STOCK_ENCODER, UPSAMPLING

CONV = "a convolution, with its padding"
NORM = "a per-pixel norm"


def _timed(conv: Conv, causal: bool | None) -> Conv:
    if causal is None:
        return conv
    return Conv(conv.module, conv.dtype, conv.history, conv.padding, conv.entered, is_centred=not causal)


def _sides(module: Any, causal: bool) -> tuple[int, ...]:
    frames = module.kernel_size[0] - 1
    return (0, 0, 0, 0, frames, 0) if causal else (0, 0, 0, 0, frames // 2, frames // 2)


def conv(module: Any, causal: bool) -> Conv | Padded | None:
    padding = getattr(module.conv, "padding_mode", "zeros")
    found = describe.inner_conv(module.conv, history="replicate", padding=padding, pads_frames=True)
    if found is not None and module.kernel_size[0] == 3:
        return _timed(found, causal)
    return describe.padded(module, _sides(module, causal))


def conv_forward(conv: Conv | Padded, hidden_states: Tensor, causal: bool | None = None) -> Any:
    if isinstance(conv, Conv):
        conv = _timed(conv, causal)
    elif causal is not None:
        conv = Padded(conv.module, _sides(conv.module, causal))
    return layers.convolve_whole(conv, hidden_states)


def _norm(module: Any) -> PixelNorm | None:
    return PixelNorm(module, epsilon=module.eps) if module.weight is None else None


def _norm_forward(norm: PixelNorm, hidden_states: Tensor) -> Tensor:
    """Its callers move the channels to the last axis."""
    return layers.normalize(norm, hidden_states.movedim(-1, 1)).movedim(1, -1)


def _shortcut(module: Any, x: Any) -> Any:
    if module.norm3 is not None:
        x = module.norm3(x.movedim(1, -1)).movedim(-1, 1)
    return x if module.conv_shortcut is None else module.conv_shortcut(x)


def block(module: Any) -> Block | None:
    found = describe.resnet(module, module.dropout, module.conv_shortcut)
    if found is None or not describe.has_fused_norms(found):
        return None
    if module.norm3 is not None and not isinstance(module.norm3, nn.LayerNorm):
        return None
    return Block(found.stages, partial(_shortcut, module), found.dtype, module)


def block_forward(
    block: Block,
    inputs: Tensor,
    temb: Tensor | None = None,
    generator: torch.Generator | None = None,
    causal: bool | None = None,
) -> Any:
    module = block.module
    loudness = [module.per_channel_scale1, module.per_channel_scale2]

    def step(conv: Conv, x: Tensor, residual: Tensor | None, reader: layers.Reader | None) -> Tensor:
        if (scale := loudness.pop(0)) is None:
            return layers.uncached(_timed(conv, causal), x, residual, reader)
        y = layers.uncached(_timed(conv, causal), x, residual)
        dtype = operands.autocast_type(x) or x.dtype
        noise = torch.randn(y.shape[3:], generator=generator, device=y.device, dtype=dtype)
        noisy: Tensor = y + (noise * scale)[:, None]
        return noisy

    if module.scale_shift_table is None:
        return executor.run_block(block, inputs, step)
    if temb is None or temb.shape != (len(inputs), module.scale_shift_table.numel(), 1, 1, 1):
        return NotImplemented
    rows = list((temb.reshape(len(inputs), 4, -1).float() + module.scale_shift_table).unbind(1))

    def modulate(stage: Stage, x: Tensor) -> tuple[Tensor, Tensor]:
        shift, scale = rows.pop(0), rows.pop(0)
        return 1 + scale, shift

    return executor.run_block(block, inputs, step, modulate)


def upsample(upsample: Resampler, hidden_states: Tensor, causal: bool | None = None) -> Tensor:
    factors, conv = upsample.module.stride, _timed(upsample.conv, causal)
    # Either the filters or their outputs are sorted by phase. On the CPU that copy counts: take the smaller.
    if hidden_states.is_cpu and hidden_states[:, 0].numel() < 27 * hidden_states.shape[1]:
        y = resampling.shuffle(layers.uncached(conv, hidden_states), factors, factors)
    else:
        y = resampling.spread(layers.convolve(conv, hidden_states, phases=prod(factors))[0], factors)
    if upsample.module.residual:
        shortcut = resampling.shuffle(hidden_states, factors, factors)
        y = resampling.add_repeated(y, shortcut, interleaved=False)
    return y[:, :, factors[0] - 1 :]


def downsample(downsample: Resampler, hidden_states: Tensor, causal: bool | None = None) -> Tensor:
    factors, x = downsample.module.stride, hidden_states
    if factors[0] > 1:
        x = resampling.join(x[:, :, : factors[0] - 1], x)
    y = resampling.unshuffle(layers.uncached(_timed(downsample.conv, causal), x), factors)
    return y + resampling.unshuffle(x, factors, downsample.module.group_size)


def _decoder(module: Any) -> Coder | None:
    # With patches of one pixel, the last shuffle is only a view of the convolution's result.
    is_view = module.patch_size == module.patch_size_t == 1
    return describe.coder(module, module.conv_in, module.conv_out if is_view else None)


STOCK_DECODER = Rule(DECODER, _decoder, None)

_TINY = {
    "latent_channels": 4,
    "block_out_channels": (8, 16),
    "decoder_block_out_channels": (8, 16),
    "layers_per_block": (1, 1, 1),
    "decoder_layers_per_block": (1, 1, 1),
    "spatio_temporal_scaling": (True, False),
    "decoder_spatio_temporal_scaling": (True, False),
    "patch_size": 2,
}
_TINY_095 = _TINY | {
    "block_out_channels": (8, 16, 32),
    "down_block_types": ("LTXVideo095DownBlock3D",) * 2,
    "downsample_type": ("temporal", "spatiotemporal"),
    "spatio_temporal_scaling": (True, True),
    "decoder_block_out_channels": (16, 32),
    "decoder_spatio_temporal_scaling": (True, True),
    "upsample_residual": (True, True),
    "upsample_factor": (2, 2),
    "timestep_conditioning": True,
}

FAMILY = Family(
    source="diffusers.models.autoencoders.autoencoder_kl_ltx",
    autoencoder="AutoencoderKLLTXVideo",
    roots=("LTXVideoEncoder3d", "LTXVideoDecoder3d"),
    rules={
        "Conv3d": POINTWISE,
        "RMSNorm": Rule(NORM, _norm, _norm_forward, needs_coder=True),
        "LTXVideoCausalConv3d": Rule(CONV, lambda module: conv(module, bool(module.is_causal)), conv_forward),
        "LTXVideoResnetBlock3d": Rule(BLOCK, block, block_forward),
        "LTXVideoUpsampler3d": Rule(UPSAMPLING, describe.resampler, upsample, needs_coder=True),
        "LTXVideoDownsampler3d": Rule(DOWNSAMPLING, describe.resampler, downsample, needs_coder=True),
        "LTXVideoEncoder3d": STOCK_ENCODER,
        "LTXVideoDecoder3d": STOCK_DECODER,
    },
    trials=[
        Trial(_TINY, {"encode": [(1, 3, 5, 8, 8)], "decode": [(1, 4, 3, 2, 2)]}),
        Trial(_TINY_095, {"encode": [(1, 3, 5, 8, 8)], "decode": [(1, 4, 2, 2, 2), (1,)]}),
    ],
)
