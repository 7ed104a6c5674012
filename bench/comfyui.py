"""Times a bf16 decode by ComfyUI's own Wan 2.1 class on a GPU, stock beside the node's, on random weights."""

import argparse
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch
from convstep.comfyui import PatchVAE
from timing import relative_error, whole_call
from torch import Tensor, nn

LATENTS = (16, 21, 60, 104)


class VAE:
    """As much of ComfyUI's wrapper as the node needs."""

    def __init__(self, model: Any) -> None:
        self.first_stage_model = model

    def decode(self, latents: Tensor) -> Any:
        return self.first_stage_model.decode(latents)


def build(checkout: Path) -> VAE:
    sys.path.insert(0, str(checkout))
    with torch.device("cuda"):
        model = importlib.import_module("comfy.ldm.wan.vae").WanVAE(
            dim=96, z_dim=16, temperal_downsample=[False, True, True]
        )
    for each in model.modules():
        if isinstance(each, (nn.Conv2d, nn.Conv3d)):
            nn.modules.conv._ConvNd.reset_parameters(each)  # ComfyUI's own layers skip this
    return VAE(model.bfloat16().eval())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="ComfyUI's folder")
    parser.add_argument("--json", type=Path, help="where to write the results")
    options = parser.parse_args()

    torch.set_grad_enabled(False)
    stock, latents = build(options.checkout), torch.randn(1, *LATENTS, device="cuda").bfloat16()
    row: dict[str, Any] = {"model": "comfyui-wan21", "shape": LATENTS}
    start = latents[:, :, :3]
    want = stock.decode(start).float().cpu()
    for column in ("stock", "exact", "fast"):
        vae = stock if column == "stock" else PatchVAE().patch(stock, column)[0]
        if not relative_error(vae.decode(start).cpu(), want) < 0.05:
            raise SystemExit(f"{column} differs from stock")
        row |= whole_call(column, vae.decode, latents)
    print(row)
    if options.json:
        sections = {"decodes, resident": {"unit": "s", "rows": [row]}}
        options.json.write_text(
            json.dumps({"machine": torch.cuda.get_device_name(), "sections": sections}) + "\n"
        )


if __name__ == "__main__":
    main()
