"""MiniMax H3 in diffusers. Its convolution calls F.conv3d itself, which the plain tier cannot see."""

from typing import Any

from torch import Tensor, nn

from .. import describe, layers
from ..descriptions import Conv, Family, Rule, Trial
from ..trial import argument_names

_PADDINGS = {"constant": "zeros", "replicate": "replicate", "reflect": "reflect"}
_SETTINGS = {
    "in_channels": 8,
    "out_channels": 8,
    "kernel_size": 3,
    "stride": 1,
    "spatial_padding": 1,
    "temporal_padding": 2,
    "spatial_padding_mode": "reflect",
}


def _conv(module: Any) -> Conv | None:
    padding = _PADDINGS.get(module.spatial_padding_mode)
    if padding is None or (module.spatial_padding, module.temporal_padding) != (1, 2):
        return None
    return describe.conv(module, (3, 3, 3), padding=padding)


def _conv_forward(conv: Conv, hidden_states: Tensor) -> Tensor:
    return layers.uncached(conv, hidden_states)


def _family(source: str, autoencoder: str, layer: str) -> Family:
    return Family(
        source=source,
        autoencoder=autoencoder,
        roots=(layer,),
        rules={layer: Rule("a causal 3x3x3 convolution, with its padding", _conv, _conv_forward)},
        trials=[Trial(_SETTINGS, {"forward": [(1, 8, 3, 3, 3)]}, model=layer)],
    )


def family_of_copy(kind: type[Any]) -> Family | None:
    """diffusers copies this convolution into other autoencoders, under names that change between releases.

    A library's class with just these settings is taken for a copy, and its trial shows whether it is one.
    """
    if not issubclass(kind, nn.Conv3d) or argument_names(kind.__init__) != list(_SETTINGS):
        return None
    # No autoencoder's methods are served, so the layer's full name stands for the family.
    return _family(kind.__module__, f"{kind.__module__}.{kind.__name__}", kind.__name__)


FAMILY = _family(
    "diffusers.models.autoencoders.autoencoder_kl_minimax_h3",
    "AutoencoderKLMiniMaxH3",
    "MiniMaxH3VideoCausalConv3d",
)
