"""The forwards that stand in for those of diffusers' video decoders.

A block never touches its children's weights, since an offloaded module has them only while it is being
called. It calls the child, and asks by keyword for the work to be fused into it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._conv3d import causal_conv3d_cache_step
from .._norm import norm_silu
from .forwards import Served, is_served


@dataclass
class Slot:
    """A convolution's place in diffusers' list of caches. Hooks copy lists, but pass an object through."""

    caches: list[Any]
    index: int


def _take_slot(feat_cache: list[Any] | None, feat_idx: list[int] | None) -> Slot | None:
    if feat_cache is None or feat_idx is None:
        return None
    feat_idx[0] += 1
    return Slot(feat_cache, feat_idx[0] - 1)


def _serves(self: Served, x: Tensor) -> bool:
    """Whether this call is ours, or stays on the stock path."""
    parameters = list(self.module.parameters())
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *parameters)):
        self.warn("convstep leaves a call that needs gradients on its stock path: use torch.no_grad()")
        return False
    if any(each.dtype == torch.float32 for each in parameters[:1]):
        self.warn("convstep leaves an fp32 VAE on its stock path: load it with torch_dtype=torch.bfloat16")
    if not (x.is_cuda or x.is_cpu) or x.dtype not in (torch.bfloat16, torch.float16):
        return False
    recast = torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type) != x.dtype
    return not recast and all(each.dtype == x.dtype for each in parameters)


def _fuses(module: nn.Module) -> bool:
    """A hook on the module must see the stock module's own output."""
    return is_served(module) and not module._forward_hooks


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last_3d)


# ---- Layers ----


def rms_norm(self: Served, x: Tensor, *, silu: bool = False) -> Any:
    if silu and _serves(self, x):
        return norm_silu(_channels_last(x), self.module.gamma.flatten())
    return nn.functional.silu(self.stock(x)) if silu else self.stock(x)


def _norm_and_activate(norm: nn.Module, activation: nn.Module, x: Tensor) -> Any:
    if _fuses(norm) and type(activation) is nn.SiLU and not activation._forward_hooks:
        return norm(x, silu=True)
    return activation(norm(x))


def wan_conv(
    self: Served,
    x: Tensor,
    cache_x: Tensor | None = None,
    *,
    slot: Slot | None = None,
    residual: Tensor | None = None,
) -> Any:
    """`slot` and `residual` come only from a block that serves this call."""
    if slot is None and residual is None and not _serves(self, x):
        return self.stock(x, cache_x)
    # Under autocast, a stock norm before this hands on fp32.
    x = _channels_last(x.to(self.module.weight.dtype))
    cache = slot.caches[slot.index] if slot else cache_x
    # A lone first frame is its own cache: an image keeps no zeros, and the next chunk skips a frame of zeros.
    is_own_cache = cache is None and x.shape[2] == 1
    y, cache_out = causal_conv3d_cache_step(
        x,
        None if cache is None else cache.to(x.device),
        self.module.weight,
        self.module.bias,
        residual=residual,
        return_cache=slot is not None and not is_own_cache,
        math=self.math,
    )
    if slot:
        slot.caches[slot.index] = x.clone() if is_own_cache else cache_out
    return y


def wan_pointwise_conv(self: Served, x: Tensor, cache_x: Tensor | None = None) -> Any:
    if not _serves(self, x):
        return self.stock(x, cache_x)
    return nn.functional.linear(x.movedim(1, -1), self.module.weight.flatten(1), self.module.bias).movedim(
        -1, 1
    )


def wan_upsample(self: Served, x: Tensor) -> Any:
    """Doubles both sides in one channels-last copy, which moves four channels as one element."""
    if not _serves(self, x) or x.shape[1] % 4:
        return self.stock(x)
    count, _, height, width = x.shape
    pixels = x.movedim(1, -1).contiguous().view(-1).view(torch.int64).view(count, height, 1, width, 1, -1)
    return (
        pixels.expand(-1, -1, 2, -1, 2, -1)
        .reshape(count, 2 * height, 2 * width, -1)
        .view(x.dtype)
        .movedim(-1, 1)
    )


def frame_conv(self: Served, x: Tensor) -> Any:
    """A 3 x 3 convolution is a step on a lone first frame, whose other time taps cost nothing."""
    if not _serves(self, x):
        return self.stock(x)
    weight = self.module.weight.unsqueeze(2).expand(-1, -1, 3, -1, -1)
    return causal_conv3d_cache_step(x.unsqueeze(2), None, weight, self.module.bias, return_cache=False)[
        0
    ].squeeze(2)


def hunyuan_conv(self: Served, hidden_states: Tensor, *, residual: Tensor | None = None) -> Any:
    if residual is None and not _serves(self, hidden_states):
        return self.stock(hidden_states)
    return self.module.conv(hidden_states, unpadded=True, residual=residual)


def hunyuan_inner_conv(
    self: Served, x: Tensor, *, unpadded: bool = False, residual: Tensor | None = None
) -> Any:
    if not unpadded:
        return self.stock(x)
    return causal_conv3d_cache_step(
        x,
        None,
        self.module.weight,
        self.module.bias,
        history="replicate",
        padding="replicate",
        residual=residual,
        return_cache=False,
        math=self.math,
    )[0]


# ---- Blocks ----


def wan_block(
    self: Served, x: Tensor, feat_cache: list[Any] | None = None, feat_idx: list[int] | None = None
) -> Any:
    block = self.module
    if not _serves(self, x):
        return self.stock(x, feat_cache, feat_idx or [0])
    x = _channels_last(x)
    skipped = block.conv_shortcut(x)
    x = block.conv1(
        _norm_and_activate(block.norm1, block.nonlinearity, x), slot=_take_slot(feat_cache, feat_idx)
    )
    x = block.dropout(_norm_and_activate(block.norm2, block.nonlinearity, x))
    slot = _take_slot(feat_cache, feat_idx)
    return (
        block.conv2(x, slot=slot, residual=skipped)
        if _fuses(block.conv2)
        else block.conv2(x, slot=slot) + skipped
    )


def wan_decoder(
    self: Served,
    x: Tensor,
    feat_cache: list[Any] | None = None,
    feat_idx: list[int] | None = None,
    first_chunk: bool | None = None,
) -> Any:
    decoder = self.module
    stream = {"feat_cache": feat_cache, "feat_idx": feat_idx or [0]}
    position = {} if first_chunk is None else {"first_chunk": first_chunk}
    if not _serves(self, x):
        return self.stock(x, **stream, **position)
    x = decoder.mid_block(decoder.conv_in(x, slot=_take_slot(feat_cache, feat_idx)), **stream)
    for block in decoder.up_blocks:
        x = block(x, **stream, **position)
    x = _norm_and_activate(decoder.norm_out, decoder.nonlinearity, x)
    return decoder.conv_out(x, slot=_take_slot(feat_cache, feat_idx)).contiguous()


def hunyuan_block(self: Served, hidden_states: Tensor) -> Any:
    block = self.module
    if not _serves(self, hidden_states):
        return self.stock(hidden_states)
    # GroupNorm works on NCDHW, and the per-pixel norm on channels-last.
    x = _channels_last(hidden_states) if is_served(block.norm1) else hidden_states.contiguous()
    y = block.conv1(_norm_and_activate(block.norm1, block.nonlinearity, x))
    y = _norm_and_activate(block.norm2, block.nonlinearity, y)
    y = block.dropout(y) if hasattr(block, "dropout") else y
    skipped = x if block.conv_shortcut is None else block.conv_shortcut(x)
    fuses = _fuses(block.conv2) and y.dtype == skipped.dtype == x.dtype
    return block.conv2(y, residual=skipped) if fuses else block.conv2(y) + skipped
