"""Decodes Wan latents as they arrive. Only the caches outlive a chunk, so the stream may be endless."""

import convstep
import torch
from diffusers import AutoencoderKLWan


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    vae = AutoencoderKLWan(base_dim=16).to(device).bfloat16().eval()  # or from_pretrained(...)
    convstep.patch(vae)
    stream = convstep.DecodeStream(vae)
    for count in (1, 2, 1):  # the first latent gives one frame, and each later one four
        latents = torch.randn(1, 16, count, 4, 4, device=device).bfloat16()
        print(tuple(stream.decode(latents).shape))


if __name__ == "__main__":
    main()
