"""Decodes latents with a stock diffusers VAE and with the patch, and prints time, peak memory and error."""

import argparse
import copy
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


def decode_start(vae: Any, latents: torch.Tensor) -> torch.Tensor:
    video: torch.Tensor = vae.decode(latents[:, :, :3].to(vae.dtype)).sample
    return video.cpu().float()


def measure(name: str, vae: Any, latents: torch.Tensor, start_in_fp32: torch.Tensor) -> None:
    error = (decode_start(vae, latents) - start_in_fp32).norm() / start_in_fp32.norm()  # also warms up
    on_gpu = latents.is_cuda
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    vae.decode(latents)
    if on_gpu:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    memory = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if on_gpu else ""
    print(f"{name}: {seconds:.2f} s{memory}, {error:.2e} from fp32", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", nargs="?", choices=FAMILIES, type=str.lower, default="wan21")
    parser.add_argument("--model", help="a hub name or a folder; random weights if left out")
    parser.add_argument("--subfolder", default="vae", help="where in it the VAE is")
    parser.add_argument("--size", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"))
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    frames, height, width = options.size or ((81, 720, 1280) if device == "cuda" else (5, 16, 16))

    torch.manual_seed(0)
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

    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        start_in_fp32 = decode_start(copy.deepcopy(vae).float(), latents)
        measure("stock", vae, latents, start_in_fp32)
        for math in ("exact", "fast"):
            report = convstep.patch(vae, math=math)
            measure(f"convstep, {math} math", vae, latents, start_in_fp32)
    print(report)


if __name__ == "__main__":
    main()
