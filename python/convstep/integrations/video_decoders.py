"""Which modules of a diffusers VAE get which forward."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from . import video_layers as layers
from .forwards import Served, has_class_forward, install, is_served, remove
from .report import PatchReport

_TINY_WAN = {
    "base_dim": 8,
    "z_dim": 4,
    "dim_mult": [1, 2, 2],
    "num_res_blocks": 1,
    "temperal_downsample": [False, True],
}

# Each family's configurations for a model small enough to try the patch on.
FAMILIES: dict[str, list[dict[str, Any]]] = {
    "AutoencoderKLWan": [_TINY_WAN, _TINY_WAN | {"is_residual": True}],
    "AutoencoderKLQwenImage": [_TINY_WAN],
    "AutoencoderKLHunyuanVideo": [
        {"block_out_channels": (8,) * 4, "layers_per_block": 1, "norm_num_groups": 2, "latent_channels": 4}
    ],
    "AutoencoderKLHunyuanVideo15": [
        {
            "block_out_channels": (8, 16, 16),
            "layers_per_block": 1,
            "latent_channels": 4,
            "spatial_compression_ratio": 4,
        }
    ],
}
_DECODES = ("_decode", "tiled_decode")


def _stock_class(module: nn.Module) -> type[Any] | None:
    return next((kind for kind in type(module).__mro__ if kind.__module__.startswith("diffusers.")), None)


def _is_plain(conv: Any, kernel: tuple[int, ...], padding: int) -> bool:
    ones = (1,) * len(kernel)
    shape = (conv.kernel_size, conv.stride, conv.dilation, conv.padding, conv.groups, conv.padding_mode)
    return shape == (kernel, ones, ones, (padding,) * len(kernel), 1, "zeros")


def _choose(module: Any, parent: Any) -> tuple[Callable[..., Any] | None, str] | None:
    """A module's new forward and what it does, or no forward and why; None if it is no concern of ours.

    A module's children have been seen to before it.
    """
    name = getattr(_stock_class(module), "__name__", "")
    is_wan = name.startswith(("Wan", "QwenImage"))
    if name.endswith("CausalConv3d") and is_wan:
        if _is_plain(module, (3, 3, 3), 0) and module._padding == (1, 1, 1, 1, 2, 0):
            return layers.wan_conv, "3x3x3 convolution, with its cache"
        if _is_plain(module, (1, 1, 1), 0) and not any(module._padding):
            return layers.wan_pointwise_conv, "1x1x1 convolution, as a channels-last matrix product"
        return None, "not a 3x3x3 convolution of stride 1"
    if name.endswith("CausalConv3d"):
        if is_served(module.conv):
            return layers.hunyuan_conv, "causal padding, folded into its convolution"
        return None, "not a stock 3x3x3 convolution of stride 1"
    if type(module) is nn.Conv3d and getattr(parent, "time_causal_padding", None) == (1, 1, 1, 1, 2, 0):
        fits = (
            _is_plain(module, (3, 3, 3), 0) and parent.pad_mode == "replicate" and _has_stock_forward(parent)
        )
        return (layers.hunyuan_inner_conv, "3x3x3 convolution") if fits else None
    if type(module) is nn.Conv2d and _is_plain(module, (3, 3), 1):
        return layers.frame_conv, "3x3 convolution"
    if name.endswith("RMS_norm") and module.gamma.dim() == 4 and not isinstance(module.bias, torch.Tensor):
        return layers.rms_norm, "norm and SiLU in one pass"
    if (
        name.endswith("Upsample")
        and is_wan
        and (module.scale_factor, module.mode) == ((2, 2), "nearest-exact")
    ):
        return layers.wan_upsample, "channels-last upsampling"
    if name.endswith(("ResidualBlock", "ResnetBlock", "ResnetBlockCausal3D")):
        forward, convs = layers.wan_block if is_wan else layers.hunyuan_block, (module.conv1, module.conv2)
    elif name.endswith("Decoder3d") and is_wan:
        forward, convs = layers.wan_decoder, (module.conv_in, module.conv_out)
    else:
        return None
    if all(map(is_served, convs)):
        return forward, "block with no copies, pads or separate adds"
    return None, "one of its convolutions stays stock"


def _has_stock_forward(module: nn.Module) -> bool:
    return (
        has_class_forward(module) and type(module).forward is (_stock_class(module) or type(module)).forward
    )


def _children_first(
    name: str, module: nn.Module, parent: nn.Module
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    for child_name, child in module.named_children():
        yield from _children_first(f"{name}.{child_name}", child, module)
    yield name, module, parent


def _clearing_on_failure(vae: Any, method: str, *arguments: Any, **keywords: Any) -> Any:
    try:
        return getattr(type(vae), method)(vae, *arguments, **keywords)
    except BaseException:
        vae._feat_map[:] = []  # the traceback's frames hold this list too
        vae.clear_cache()
        raise


def _patch(name: str, vae: Any, math: str, report: PatchReport) -> None:
    warned: set[str] = set()
    for path, module, parent in _children_first(f"{name}.decoder".lstrip("."), vae.decoder, vae):
        if choice := _choose(module, parent):
            forward, text = choice if _has_stock_forward(module) else (None, "it has a forward of its own")
            (report.served if forward else report.left)[path] = text
            if forward:
                install(Served(module, forward, math, warned))
    if hasattr(vae, "clear_cache"):
        vae.clear_cache()
        for method in _DECODES:
            vars(vae).setdefault(method, functools.partial(_clearing_on_failure, vae, method))


def _trial_error(family: type[Any], config: dict[str, Any]) -> float:
    """Of a tiny patched bf16 model against its stock fp32 self, over a few chunks."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        vae = family(**config).eval().bfloat16().float()
        latents = torch.randn(1, 4, 3, 2, 2).bfloat16()
        want = vae.decode(latents.float()).sample
        _patch("", vae.bfloat16(), "exact", PatchReport(""))
        return float((vae.decode(latents).sample - want).norm() / want.norm())


@functools.cache
def _check_family(family: Any) -> None:
    """Our forwards restate diffusers' own, so they must be shown to agree with the installed version."""
    rounding_alone = 0.05
    version = sys.modules["diffusers"].__version__
    message = f"diffusers {version} has changed {family.__name__}, so convstep cannot patch it"
    try:
        errors = [_trial_error(family, config) for config in FAMILIES[family.__name__]]
    except Exception as error:
        raise RuntimeError(f"{message}: {error!r}") from error
    if not all(error < rounding_alone for error in errors):
        raise RuntimeError(f"{message}: a trial decode differs from stock by {max(errors):.0%}")


def _vaes(model: nn.Module) -> list[tuple[str, Any, Any]]:
    found = ((name, module, _stock_class(module)) for name, module in model.named_modules())
    return [(name, module, kind) for name, module, kind in found if kind and kind.__name__ in FAMILIES]


def patch(model: nn.Module, math: str) -> PatchReport | None:
    vaes, report = _vaes(model), PatchReport(type(model).__name__)
    for _, _, family in vaes:
        _check_family(family)
    unpatch(model)
    for name, vae, _ in vaes:
        _patch(name, vae, math, report)
    return report if vaes else None


def unpatch(model: nn.Module) -> None:
    for _, vae, _ in _vaes(model):
        for module in vae.decoder.modules():
            remove(module)
        for method in _DECODES:
            if getattr(vars(vae).get(method), "func", None) is _clearing_on_failure:
                delattr(vae, method)
