"""MiniMax H3 in diffusers. Its convolution calls F.conv3d itself, which the plain tier cannot see."""

import sys
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from .. import describe, guard, layers
from ..descriptions import Conv, Family, Rule, Trial

_LAYER = "MiniMaxH3VideoCausalConv3d"
_PADDINGS = {"constant": "zeros", "replicate": "replicate", "reflect": "reflect"}
_TINY = {"in_channels": 8, "out_channels": 8, "kernel_size": 3, "spatial_padding": 1, "temporal_padding": 2}


def _conv(module: Any) -> Conv | None:
    padding = _PADDINGS.get(module.spatial_padding_mode)
    if padding is None or (module.spatial_padding, module.temporal_padding) != (1, 2):
        return None
    return describe.conv(module, (3, 3, 3), padding=padding)


def _conv_forward(conv: Conv, hidden_states: Tensor) -> Tensor:
    return layers.uncached(conv, hidden_states)


FAMILY = Family(
    source="diffusers.models.autoencoders.autoencoder_kl_minimax_h3",
    autoencoder="AutoencoderKLMiniMaxH3",
    roots=(_LAYER,),
    rules={_LAYER: Rule("a causal 3x3x3 convolution, with its padding", _conv, _conv_forward)},
    trials=[
        Trial(_TINY | {"spatial_padding_mode": mode}, {"forward": [(1, 8, frames, 3, 3)]}, model=_LAYER)
        for mode in _PADDINGS
        for frames in (1, 3)
    ],
)


def original_of(kind: type[Any]) -> type[Any] | None:
    """MiniMax H3's convolution, if this class has the same forward, instruction for instruction.

    diffusers copies it into other autoencoders, under names that change between releases.
    """
    original = getattr(sys.modules.get(FAMILY.source), _LAYER, None)
    if original is None or not issubclass(kind, nn.Conv3d):
        return None
    if not all(guard.is_original(each.forward, each) for each in (kind, original)):
        return None
    code = attrgetter("co_code", "co_consts", "co_names", "co_varnames")
    return original if code(kind.forward.__code__) == code(original.forward.__code__) else None
