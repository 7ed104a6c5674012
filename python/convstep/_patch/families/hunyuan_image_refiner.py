"""HunyuanImage's refiner in diffusers: HunyuanVideo 1.5, but its resamplers take every frame for an image."""

from functools import partial

from ..descriptions import Family, Rule
from .common import DOWNSAMPLING, UPSAMPLING
from .hunyuan_video15 import TRIAL, downsample, downsampler, rules, upsample, upsampler

FAMILY = Family(
    source="diffusers.models.autoencoders.autoencoder_kl_hunyuanimage_refiner",
    autoencoder="AutoencoderKLHunyuanImageRefiner",
    roots=("HunyuanImageRefinerEncoder3D", "HunyuanImageRefinerDecoder3D"),
    rules=rules("HunyuanImageRefiner")
    | {
        "HunyuanImageRefinerUpsampleDCAE": Rule(
            UPSAMPLING, upsampler, partial(upsample, are_images=True), needs_coder=True
        ),
        "HunyuanImageRefinerDownsampleDCAE": Rule(
            DOWNSAMPLING, downsampler, partial(downsample, are_images=True), needs_coder=True
        ),
    },
    trials=[TRIAL],
)
