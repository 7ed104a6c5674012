"""HunyuanVideo 1.5 in diffusers: the convolution of 1.0 and the norm of Wan, on a clip that comes whole."""

from typing import Any

from torch import Tensor

from .. import descriptions as describe
from .. import executor
from ..descriptions import Block, Decoder, Family, Rule, Trial
from . import hunyuan_video, wan


def _block(module: Any) -> Block | None:
    return describe.resnet(module, dropout=None)


def _block_forward(block: Block, hidden_states: Tensor) -> Tensor:
    return executor.run_block(block, hidden_states)


def _decoder(module: Any) -> Decoder | None:
    last = describe.stage(module.norm_out, module.conv_act, module.conv_out)
    return describe.decoder(module, module.conv_in, last, channels_last=True)


def _decoder_forward(decoder: Decoder, hidden_states: Tensor) -> Any:
    def body(x: Tensor) -> Tensor:
        x = x + hidden_states.repeat_interleave(decoder.module.repeat, dim=1)
        for block in (decoder.module.mid_block, *decoder.module.up_blocks):
            x = block(x)
        return x

    return executor.run_decoder(decoder, hidden_states, body)


def rules(prefix: str) -> dict[str, Rule]:
    return {
        f"{prefix}CausalConv3d": hunyuan_video.CONV,
        f"{prefix}RMS_norm": wan.NORM,
        f"{prefix}ResnetBlock": Rule("a block of stock layers, fused", _block, _block_forward),
        f"{prefix}Decoder3D": Rule("a decoder of stock layers, channels-last", _decoder, _decoder_forward),
    }


TINY = {
    "block_out_channels": (8, 16, 16),
    "layers_per_block": 1,
    "latent_channels": 4,
    "spatial_compression_ratio": 4,
}

FAMILY = Family(
    source="diffusers.models.autoencoders.autoencoder_kl_hunyuanvideo15",
    autoencoder="AutoencoderKLHunyuanVideo15",
    roots=("HunyuanVideo15Decoder3D",),
    rules=rules("HunyuanVideo15"),
    trials=[Trial(TINY, {"decode": [(1, 4, 3, 2, 2)]})],
)
