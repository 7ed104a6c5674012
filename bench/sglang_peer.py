"""SGLang's Winograd convolution as an optional peer, from its installed package."""

import importlib.util
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

SOURCE = "kernels/ops/diffusion/conv/winograd_conv3d_triton.py"


@cache
def _load() -> Callable[..., Any] | None:
    """Only the one file, which needs PyTorch and Triton alone: `pip install --no-deps sglang` is enough."""
    package = importlib.util.find_spec("sglang")
    path = Path(package.origin).parent / SOURCE if package and package.origin else None
    spec = importlib.util.spec_from_file_location("sglang_winograd", path) if path and path.exists() else None
    if not (spec and spec.loader):
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return partial(module.try_winograd_conv3d, fuse_cache=True)


def sglang_step(x: Tensor, cache: Tensor, weight: Tensor) -> Callable[[], tuple[Tensor, Tensor]] | None:
    """A call that returns y, without a bias, and the next cache. Its filters are transformed beforehand.

    None if SGLang is not installed, or declines: it takes one channels-last bf16 clip on CUDA.
    """
    convolve = _load() if x.is_cuda else None
    if not convolve:
        return None
    step = partial(convolve, x, weight, {}, history=cache)
    # Its kernels want tl.cdiv of constants to be a constant. In Triton 3.6 only triton.cdiv gives one.
    with patch("triton.language.cdiv", importlib.import_module("triton").cdiv):
        return step if step() is not None else None
