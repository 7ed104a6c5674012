"""The families of the fused tier. docs/architecture.md says how to add one."""

from importlib import import_module

from ..descriptions import Family

_ADAPTERS = [
    "wan",
    "qwen_image",
    "hunyuan_video",
    "hunyuan_video15",
    "hunyuan_image_refiner",
    "ltx",
    "ltx2",
    "cogvideox",
    "mochi",
    "minimax_h3",
]
FAMILIES: list[Family] = [import_module(f".{name}", __name__).FAMILY for name in _ADAPTERS]
