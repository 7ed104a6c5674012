"""HunyuanVideo 1.0 in diffusers.

The decoder takes a clip whole, so there are no caches. It stays NCDHW, which PyTorch's GroupNorm needs.
"""

from typing import Any

from torch import Tensor

from .. import descriptions as describe
from .. import executor
from ..descriptions import Block, Conv, Decoder, Family, Rule, Trial


def _conv(module: Any) -> Conv | None:
    if (module.time_causal_padding, module.pad_mode) != ((1, 1, 1, 1, 2, 0), "replicate"):
        return None
    return describe.inner_conv(module.conv, history="replicate", padding="replicate")


def _conv_forward(conv: Conv, hidden_states: Tensor) -> Tensor:
    return executor.uncached(conv, hidden_states)


def _block(module: Any) -> Block | None:
    return describe.resnet(module, module.dropout)


def _block_forward(block: Block, hidden_states: Tensor) -> Tensor:
    return executor.run_block(block, hidden_states.contiguous())


def _decoder(module: Any) -> Decoder | None:
    last = describe.stage(module.conv_norm_out, module.conv_act, module.conv_out)
    return describe.decoder(module, module.conv_in, last, channels_last=False)


def _decoder_forward(decoder: Decoder, hidden_states: Tensor) -> Any:
    def body(x: Tensor) -> Tensor:
        for block in (decoder.module.mid_block, *decoder.module.up_blocks):
            x = block(x)
        return x

    return executor.run_decoder(decoder, hidden_states, body)


CONV = Rule("a causal 3x3x3 convolution, with its replicated padding", _conv, _conv_forward)

FAMILY = Family(
    source="diffusers.models.autoencoders.autoencoder_kl_hunyuan_video",
    autoencoder="AutoencoderKLHunyuanVideo",
    roots=("HunyuanVideoDecoder3D",),
    rules={
        "HunyuanVideoCausalConv3d": CONV,
        "HunyuanVideoResnetBlockCausal3D": Rule("a block of stock layers, fused", _block, _block_forward),
        "HunyuanVideoDecoder3D": Rule("a decoder of stock layers", _decoder, _decoder_forward),
    },
    trials=[
        Trial(
            {
                "block_out_channels": (8,) * 4,
                "layers_per_block": 1,
                "norm_num_groups": 2,
                "latent_channels": 4,
            },
            {"decode": [(1, 4, 3, 2, 2)]},
        )
    ],
)
