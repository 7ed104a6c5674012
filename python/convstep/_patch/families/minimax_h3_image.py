"""MiniMax H3's autoencoder for images in diffusers, which has the same convolution."""

from .minimax_h3 import family

FAMILY = family(
    "autoencoder_kl_minimax_h3_image", "AutoencoderKLMiniMaxH3Image", "MiniMaxH3ImageCausalConv3d"
)
