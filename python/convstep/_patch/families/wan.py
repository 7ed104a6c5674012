"""Wan 2.1 and 2.2 in diffusers.

The decoder takes a clip chunk by chunk. Its convolutions keep their caches in one list, `feat_cache`, and
find their place there by counting up `feat_idx[0]`.
"""

from typing import Any

from torch import Tensor

from .. import descriptions as describe
from .. import executor
from ..descriptions import Block, Conv, Decoder, Doubling, Family, PixelNorm, Rule

_KERNEL_BY_PADDING = {(1, 1, 1, 1, 2, 0): (3, 3, 3), (0, 0, 0, 0, 0, 0): (1, 1, 1)}


def _conv(module: Any) -> Conv | None:
    kernel = _KERNEL_BY_PADDING.get(tuple(module._padding))
    return None if kernel is None else describe.conv(module, kernel)


def _conv_forward(conv: Conv, x: Tensor, cache_x: Tensor | None = None) -> Any:
    if not any(conv.module._padding):
        return executor.convolve_pointwise(conv, x)
    if cache_x is not None and cache_x.shape[2] > 2:
        return NotImplemented  # a step takes at most two frames of cache
    return executor.convolve(conv, x, cache_x)[0]


def _frame_conv(module: Any) -> Conv | None:
    return describe.conv(module, (3, 3), own_padding=(1, 1))


def _frame_conv_forward(conv: Conv, input: Tensor) -> Tensor:
    return executor.convolve_frames(conv, input)


def _norm_forward(norm: PixelNorm, x: Tensor) -> Tensor:
    return executor.normalize(norm, x)


def _upsample(module: Any) -> Doubling | None:
    settings = (module.size, module.scale_factor, module.mode, module.align_corners)
    return Doubling() if settings == (None, (2, 2), "nearest-exact", None) else None


def _upsample_forward(_: Doubling, x: Tensor) -> Tensor:
    return executor.double_frames(x)


def _step(feat_cache: list[Any] | None, feat_idx: list[int]) -> executor.Step:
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
    return describe.resnet(module, module.dropout)


def _block_forward(
    block: Block, x: Tensor, feat_cache: list[Any] | None = None, feat_idx: list[int] | None = None
) -> Any:
    if feat_cache is not None and feat_idx is None:
        return NotImplemented  # stock would count in its default argument
    return executor.run_block(block, x, _step(feat_cache, feat_idx or [0]))


def _decoder(module: Any) -> Decoder | None:
    last = describe.stage(module.norm_out, module.nonlinearity, module.conv_out)
    return describe.decoder(module, module.conv_in, last, channels_last=True)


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
        x = decoder.module.mid_block(x, feat_cache=feat_cache, feat_idx=index)
        for block in decoder.module.up_blocks:
            x = block(x, feat_cache=feat_cache, feat_idx=index, **position)
        return x

    return executor.run_decoder(decoder, x, body, _step(feat_cache, index))


NORM = Rule("a per-pixel norm", describe.pixel_norm, _norm_forward)


def rules(prefix: str) -> dict[str, Rule]:
    return {
        f"{prefix}CausalConv3d": Rule(
            "a causal 3x3x3 convolution with its padding and cache, or a 1x1x1 one", _conv, _conv_forward
        ),
        f"{prefix}RMS_norm": NORM,
        f"{prefix}Upsample": Rule("a 2x nearest upsampling", _upsample, _upsample_forward, rank=4),
        "Conv2d": Rule("a 3x3 convolution, padded with zeros", _frame_conv, _frame_conv_forward, rank=4),
        f"{prefix}ResidualBlock": Rule("a block of stock layers, fused", _block, _block_forward),
        f"{prefix}Decoder3d": Rule("a decoder of stock layers, channels-last", _decoder, _decoder_forward),
    }


TINY = {
    "base_dim": 8,
    "z_dim": 4,
    "dim_mult": [1, 2, 2],
    "num_res_blocks": 1,
    "temperal_downsample": [False, True],
}

FAMILY = Family(
    source="diffusers.models.autoencoders.autoencoder_kl_wan",
    autoencoder="AutoencoderKLWan",
    decoder="WanDecoder3d",
    rules=rules("Wan"),
    trials=[TINY, TINY | {"is_residual": True}],
)
