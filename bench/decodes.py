"""Times whole decodes of diffusers' VAEs on random bf16 weights, stock beside patched, and writes JSON.

Of convstep it uses only `patch` and `unpatch`, so it can measure an earlier release too.
"""

import argparse
import copy
import gc
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import accelerate
import convstep
import diffusers
import torch
from timing import relative_error
from torch import Tensor

Row = dict[str, Any]


class Model(NamedTuple):
    autoencoder: str
    config: dict[str, Any]
    """The published model's, where that is not the default."""
    latents: tuple[int, int, int, int]
    """Channels, frames, height and width."""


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
MODELS = {
    "wan21": Model("AutoencoderKLWan", {}, (16, 21, 90, 160)),
    "wan22": Model("AutoencoderKLWan", WAN_22, (48, 9, 44, 80)),
    "qwen-image": Model("AutoencoderKLQwenImage", {}, (16, 1, 166, 166)),
    "hunyuan10": Model("AutoencoderKLHunyuanVideo", {}, (16, 5, 32, 32)),
    "hunyuan15": Model("AutoencoderKLHunyuanVideo15", {}, (32, 5, 30, 53)),
    "ltx2": Model("AutoencoderKLLTX2Video", {}, (128, 16, 22, 40)),
    "mochi": Model("AutoencoderKLMochi", {}, (12, 4, 60, 106)),
    "cogvideox": Model("AutoencoderKLCogVideoX", {}, (16, 13, 60, 90)),
}


def offload_blocks(vae: Any, device: torch.device) -> None:
    """On the decoder, since most VAEs load their groups in `forward`, which `decode` never calls."""
    diffusers.hooks.apply_group_offloading(
        vae.decoder, device, num_blocks_per_group=1, exclude_kwargs=["feat_cache", "feat_idx"]
    )


# The ways to save memory. Each is applied to a model that is on the device.
MODES: dict[str, Callable[[Any, torch.device], object]] = {
    "resident": lambda vae, device: None,
    "tiled": lambda vae, device: vae.enable_tiling(),
    "sequential": lambda vae, device: accelerate.cpu_offload(vae, device),
    "leaf": lambda vae, device: vae.enable_group_offload(device, offload_type="leaf_level"),
    "block": offload_blocks,
    "casting": lambda vae, device: vae.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16),
}
COLUMNS = ("stock", "exact", "fast")
SAMPLE = (slice(None), slice(None), slice(3), slice(32), slice(32))
"""The corner of the latents on which errors are measured, as a whole decode in fp32 would take too long."""


def build(model: Model, device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        vae = getattr(diffusers, model.autoencoder)(**model.config)
    return vae.bfloat16().eval()


def timed_decode(vae: Any, latents: Tensor) -> float:
    torch.get_device_module(latents.device).synchronize()
    start = time.perf_counter()
    vae.decode(latents)
    torch.get_device_module(latents.device).synchronize()
    return time.perf_counter() - start


def measure(vae: Any, latents: Tensor, runs: int) -> Row:
    """The best of `runs` by the wall clock. A stream's first three latents meet all its shapes."""
    is_stream = hasattr(vae, "clear_cache")
    vae.decode(latents[:, :, :3] if is_stream else latents)
    if latents.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    row = {"": min(timed_decode(vae, latents) for _ in range(runs))}
    return row | ({"_GB": torch.cuda.max_memory_allocated() / 1e9} if latents.is_cuda else {})


def compare(name: str, mode: str, options: argparse.Namespace) -> Row:
    model, device = MODELS[name], torch.device(options.device)
    vae = build(model, device)
    shape = (model.latents[0], *(options.latents or model.latents[1:]))
    latents = torch.randn(1, *shape, device=device).bfloat16()
    sample = latents[SAMPLE].contiguous()
    want = copy.deepcopy(vae).float().decode(sample.float()).sample.cpu() if options.errors else None
    MODES[mode](vae, device)
    row: Row = {"model": name, "shape": shape}
    for column in options.columns:
        convstep.unpatch(vae)
        if column != "stock":
            try:
                convstep.patch(vae, math=column)
            except ValueError as error:
                print(f"{name}: {error}")
                continue
        figures = measure(vae, latents, options.runs)
        if want is not None:
            figures["_error"] = relative_error(vae.decode(sample).sample.cpu(), want)
        row |= {column + suffix: float(f"{value:.4g}") for suffix, value in figures.items()}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=str.lower, help=f"{', '.join(MODELS)}; all if left out")
    parser.add_argument("--modes", nargs="+", type=str.lower, choices=MODES, default=["resident"])
    parser.add_argument("--columns", nargs="+", type=str.lower, choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--runs", type=int, default=1, help="timed decodes for each figure")
    parser.add_argument(
        "--errors", action="store_true", help="also each column's error against stock in fp32"
    )
    parser.add_argument("--latents", type=int, nargs=3, metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        type=str.lower,
        default="cuda" if torch.cuda.is_available() else "cpu",
    )
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()!r}")
    if options.runs < 1:
        parser.error("--runs must be at least 1")

    torch.backends.cudnn.allow_tf32 = False
    torch.set_grad_enabled(False)
    on_gpu = options.device == "cuda"
    report: Row = {
        "machine": torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads",
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "diffusers": diffusers.__version__,
        "sections": {},
    }
    for mode in options.modes:
        title, rows = f"decodes, {mode}", list[Row]()
        report["sections"][title] = {"unit": "s", "rows": rows}
        print(f"\n{title}, s")
        for name in options.models or MODELS:
            rows.append(compare(name, mode, options))
            gc.collect()  # hooks tie a model into cycles, and it would count in the next one's peak
            print("  ".join(f"{key} {value}" for key, value in rows[-1].items()), flush=True)
            if options.json:
                options.json.write_text(json.dumps(report) + "\n")


if __name__ == "__main__":
    main()
