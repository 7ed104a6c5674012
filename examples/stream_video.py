"""Decodes an endless stream of Wan latents chunk by chunk. Only the caches outlive a chunk."""

from collections.abc import Iterable, Iterator
from typing import Any

import convstep
import torch
from diffusers import AutoencoderKLWan


@torch.inference_mode()
def decode_stream(vae: Any, latents: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Takes Wan 2.1 latents of (B, C, 1, H, W). The first gives one frame, and each later one four."""
    caches = [None] * sum(isinstance(module, torch.nn.Conv3d) for module in vae.decoder.modules())
    for index, latent in enumerate(latents):
        frames = vae.decoder(
            vae.post_quant_conv(latent), feat_cache=caches, feat_idx=[0], first_chunk=index == 0
        )
        yield frames.clamp(-1, 1)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    vae = AutoencoderKLWan(base_dim=16).to(device).bfloat16().eval()  # or from_pretrained(...)
    convstep.patch(vae)
    latents = (torch.randn(1, 16, 1, 4, 4, device=device).bfloat16() for _ in range(4))
    for frames in decode_stream(vae, latents):
        print(tuple(frames.shape))


if __name__ == "__main__":
    main()
