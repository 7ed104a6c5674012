"""Decodes latents with a stock diffusers VAE and with the patch, and prints time and peak memory."""

import argparse
import time
from typing import Any

import convstep
import diffusers
import torch

WAN_22 = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}
# The class, and the published model's configuration where it is not the default.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "wan21": ("AutoencoderKLWan", {}),
    "wan22": ("AutoencoderKLWan", WAN_22),
    "qwen-image": ("AutoencoderKLQwenImage", {}),
    "hunyuan10": ("AutoencoderKLHunyuanVideo", {}),
    "hunyuan15": ("AutoencoderKLHunyuanVideo15", {}),
}


def timed_decode(name: str, vae: Any, latents: torch.Tensor) -> torch.Tensor:
    on_gpu = latents.is_cuda
    if on_gpu:
        vae.decode(latents[:, :, :3])  # loads the kernels
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    video: torch.Tensor = vae.decode(latents).sample
    if on_gpu:
        torch.cuda.synchronize()
    memory = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if on_gpu else ""
    print(f"{name}: {time.perf_counter() - start:.2f} s{memory}", flush=True)
    return video.cpu().float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="?", choices=FAMILIES, type=str.lower, default="wan21")
    parser.add_argument("--model", help="a hub name or a folder; random weights if left out")
    parser.add_argument("--subfolder", default="vae", help="where in it the VAE is")
    parser.add_argument("--size", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"))
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    frames, height, width = options.size or ((81, 720, 1280) if device == "cuda" else (5, 16, 16))

    name, config = FAMILIES[options.family]
    if options.model:
        vae = getattr(diffusers, name).from_pretrained(options.model, subfolder=options.subfolder)
    else:
        with torch.device(device):
            vae = getattr(diffusers, name)(**config)
    vae = vae.to(device).bfloat16().eval()
    channels, scale = vae.config.get("z_dim") or vae.config.latent_channels, vae.spatial_compression_ratio
    latents = torch.randn(
        1, channels, (frames + 3) // 4, height // scale, width // scale, device=device
    ).bfloat16()

    with torch.inference_mode():
        stock = timed_decode("stock", vae, latents)
        for math in ("exact", "fast"):
            report = convstep.patch(vae, math=math)
            video = timed_decode(f"convstep, {math} math", vae, latents)
            print(f"  differs from stock by {(video - stock).norm() / stock.norm():.1e}")
    print(report)


if __name__ == "__main__":
    main()
