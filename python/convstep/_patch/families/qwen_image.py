"""Qwen-Image in diffusers: Wan 2.1's classes under other names."""

from ..descriptions import Family, Trial
from . import wan

FAMILY = Family(
    source="diffusers.models.autoencoders.autoencoder_kl_qwenimage",
    autoencoder="AutoencoderKLQwenImage",
    roots=("QwenImageEncoder3d", "QwenImageDecoder3d"),
    rules=wan.rules("QwenImage"),
    trials=[Trial(wan.TINY, wan.CALLS)],
)
