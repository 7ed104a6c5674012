"""Decodes latents with a stock diffusers VAE and with the patch, and prints how far each is from fp32.

bench/decodes.py measures time and memory.
"""

import argparse
import copy
from typing import Any

import convstep
import diffusers
import torch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub name or a folder; a small Wan with random weights if left out")
    parser.add_argument("--subfolder", default="vae", help="where in it the VAE is")
    parser.add_argument(
        "--size", type=int, nargs=3, default=(9, 64, 64), metavar=("FRAMES", "HEIGHT", "WIDTH")
    )
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    torch.manual_seed(0)
    vae: Any
    if options.model:
        vae = diffusers.AutoModel.from_pretrained(options.model, subfolder=options.subfolder)
    else:
        vae = diffusers.AutoencoderKLWan(base_dim=16)
    vae = vae.to(device).bfloat16().eval()

    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        clip = torch.zeros(1, 3, *options.size, device=device, dtype=vae.dtype)
        latents = torch.randn_like(vae.encode(clip).latent_dist.mean)  # of the shape that the family gives it
        want = copy.deepcopy(vae).float().decode(latents.float()).sample

        def show(name: str) -> None:
            print(f"{name}: {(vae.decode(latents).sample - want).norm() / want.norm():.2e} from fp32")

        show("stock")
        for math in ("exact", "fast"):
            report = convstep.patch(vae, math=math)
            show(f"convstep, {math} math")
    print(report)


if __name__ == "__main__":
    main()
