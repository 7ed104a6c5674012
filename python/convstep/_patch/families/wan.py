"""Wan 2.1 and 2.2 in diffusers.

A coder takes a clip chunk by chunk. Its convolutions keep their caches in one list, `feat_cache`, and
find their place there by counting up `feat_idx[0]`.
"""

from math import prod
from typing import Any

from torch import Tensor, nn

from .. import bands, describe, executor, resampling
from ..descriptions import Block, Conv, Decoder, Family, PixelNorm, Resampler, Rule, Trial
from .common import BLOCK, DECODER, DOWNSAMPLING, SHORTCUT, STOCK_ENCODER

_KERNEL_BY_PADDING = {(1, 1, 1, 1, 2, 0): (3, 3, 3), (0, 0, 0, 0, 0, 0): (1, 1, 1)}


def conv(module: Any) -> Conv | None:
    kernel = _KERNEL_BY_PADDING.get(tuple(module._padding))
    return None if kernel is None else describe.conv(module, kernel)


def conv_forward(layer: Conv, x: Tensor, cache_x: Tensor | None = None) -> Any:
    if not any(layer.module._padding):
        return executor.convolve_pointwise(layer, x)
    if cache_x is not None and cache_x.shape[2] > 2:
        return NotImplemented  # a step takes at most two frames of cache
    return executor.convolve(layer, x, cache_x)[0]


def _frame_conv(module: Any) -> Conv | None:
    return describe.conv(module, (3, 3), own_padding=(1, 1))


def _frame_conv_forward(conv: Conv, input: Tensor) -> Tensor:
    return executor.convolve_frames(conv, input)


def _norm_forward(norm: PixelNorm, x: Tensor) -> Tensor:
    return executor.normalize(norm, x)


def _upsample(module: Any) -> Resampler | None:
    settings = (module.size, module.scale_factor, module.mode, module.align_corners)
    return Resampler(module) if settings == (None, (2, 2), "nearest-exact", None) else None


def _upsample_forward(_: Resampler, x: Tensor) -> Tensor:
    return executor.double_frames(x)


def is_downsampling(module: Any) -> bool:
    """Whether this nn.Sequential pads with zeros below and to the right, and then has one more layer."""
    return len(module) == 2 and type(module[0]) is nn.ZeroPad2d and tuple(module[0].padding) == (0, 1, 0, 1)


def _downsample(module: Any) -> Conv | None:
    return describe.halving(module[1]) if is_downsampling(module) else None


def _downsample_forward(conv: Conv, input: Tensor) -> Tensor:
    return executor.halve_frames(conv, input)


def _factors(module: Any) -> resampling.Factors:
    return (module.factor_t, module.factor_s, module.factor_s)


def _average_forward(shortcut: Resampler, x: Tensor) -> Tensor:
    factors = _factors(shortcut.module)
    if missing := -x.shape[2] % factors[0]:
        x = resampling.join(x.new_zeros(*x.shape[:2], missing, *x.shape[3:]), x)
    return resampling.unshuffle(x, factors, shortcut.module.group_size)


def _duplicate_forward(shortcut: Resampler, x: Tensor, first_chunk: bool = False) -> Any:
    """Stock repeats each channel, and then shuffles channels into pixels.

    Along a cell's last axes the pixels are thus copies of each other, and `spread` can repeat them itself.
    """
    frames, rows, columns = factors = _factors(shortcut.module)
    for phases in ((1, 1, 1), (frames, 1, 1), (frames, rows, 1), factors):
        if prod(phases) * shortcut.module.repeats == frames * rows * columns:
            y = resampling.spread(resampling.sort_by_phase(x, prod(phases)), factors, phases)
            return y[:, :, frames - 1 :] if first_chunk else y
    return NotImplemented


def cached_step(feat_cache: list[Any] | None, feat_idx: list[int]) -> executor.Step:
    if feat_cache is None:
        return executor.uncached

    def step(conv: Conv, x: Tensor, residual: Tensor | None) -> Tensor:
        index = feat_idx[0]
        cache = feat_cache[index]
        # As in stock, a lone first frame is cached without a frame of zeros before it. That halves the caches
        # of an image, and spares the next chunk's step those zeros.
        is_own_cache = cache is None and x.shape[2] == 1
        y, cache_out = executor.convolve(conv, x, cache, residual, return_cache=not is_own_cache)
        feat_cache[index] = x.clone() if is_own_cache else cache_out
        feat_idx[0] += 1
        return y

    return step


def _block(module: Any) -> Block | None:
    return describe.resnet(module, module.dropout, module.conv_shortcut)


def _block_forward(
    block: Block, x: Tensor, feat_cache: list[Any] | None = None, feat_idx: list[int] | None = None
) -> Any:
    if feat_cache is not None and feat_idx is None:
        return NotImplemented  # stock would count in its default argument
    return executor.run_block(block, x, cached_step(feat_cache, feat_idx or [0]))


def _decoder(module: Any) -> Decoder | None:
    last = describe.stage(module.norm_out, module.nonlinearity, module.conv_out)
    return describe.decoder(module, module.conv_in, last)


def _decoder_forward(
    decoder: Decoder,
    x: Tensor,
    feat_cache: list[Any] | None = None,
    feat_idx: list[int] | None = None,
    first_chunk: bool | None = None,
) -> Any:
    if feat_cache is not None and feat_idx is None:
        return NotImplemented
    index = feat_idx or [0]
    position = {} if first_chunk is None else {"first_chunk": first_chunk}  # it came with Wan 2.2

    def body(x: Any) -> Any:
        # The middle block's attention spans the frame, so ranks can share only what follows it.
        x = bands.split(decoder.module.mid_block(x, feat_cache=feat_cache, feat_idx=index))
        for block in decoder.module.up_blocks:
            x = bands.trim(block(x, feat_cache=feat_cache, feat_idx=index, **position))
        return x

    return executor.run_decoder(decoder, x, body, cached_step(feat_cache, index))


CONV = Rule("a causal 3x3x3 convolution with its padding and cache, or a 1x1x1 one", conv, conv_forward)
NORM = Rule("a per-pixel norm", describe.pixel_norm, _norm_forward)
UPSAMPLE = Rule("a 2x nearest upsampling", _upsample, _upsample_forward, rank=4)
FRAME_CONV = Rule("a 3x3 convolution, padded with zeros", _frame_conv, _frame_conv_forward, rank=4)
RESAMPLING_RULES = {
    "Conv2d": FRAME_CONV,
    "Sequential": Rule(DOWNSAMPLING, _downsample, _downsample_forward, rank=4, needs_coder=True),
    "AvgDown3D": Rule(SHORTCUT, Resampler, _average_forward, needs_coder=True),
    "DupUp3D": Rule(SHORTCUT, Resampler, _duplicate_forward, needs_coder=True),
}


def rules(prefix: str) -> dict[str, Rule]:
    return RESAMPLING_RULES | {
        f"{prefix}CausalConv3d": CONV,
        f"{prefix}RMS_norm": NORM,
        f"{prefix}Upsample": UPSAMPLE,
        f"{prefix}ResidualBlock": Rule(BLOCK, _block, _block_forward),
        f"{prefix}Encoder3d": STOCK_ENCODER,
        f"{prefix}Decoder3d": Rule(DECODER, _decoder, _decoder_forward),
    }


TINY = {
    "base_dim": 8,
    "z_dim": 4,
    "dim_mult": [1, 2, 2],
    "num_res_blocks": 1,
    "temperal_downsample": [False, True],
}
CALLS: dict[str, list[tuple[int, ...]]] = {"encode": [(1, 3, 9, 8, 8)], "decode": [(1, 4, 3, 2, 2)]}

FAMILY = Family(
    source="diffusers.models.autoencoders.autoencoder_kl_wan",
    autoencoder="AutoencoderKLWan",
    roots=("WanEncoder3d", "WanDecoder3d"),
    rules=rules("Wan"),
    trials=[Trial(TINY, CALLS), Trial(TINY | {"is_residual": True}, CALLS)],
)
