"""AutoencoderKLPH3Image in diffusers, which has MiniMax H3's convolution."""

from .minimax_h3 import family

FAMILY = family("autoencoder_kl_p_h3_image", "AutoencoderKLPH3Image", "PH3ImageCausalConv3d")
