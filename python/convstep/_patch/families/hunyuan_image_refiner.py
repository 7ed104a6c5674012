"""HunyuanImage's refiner in diffusers. It differs from HunyuanVideo 1.5 only in modules that stay stock."""

from ..descriptions import Family, Trial
from . import hunyuan_video15

FAMILY = Family(
    source="diffusers.models.autoencoders.autoencoder_kl_hunyuanimage_refiner",
    autoencoder="AutoencoderKLHunyuanImageRefiner",
    roots=("HunyuanImageRefinerDecoder3D",),
    rules=hunyuan_video15.rules("HunyuanImageRefiner"),
    trials=[Trial(hunyuan_video15.TINY, {"decode": [(1, 4, 3, 2, 2)]})],
)
