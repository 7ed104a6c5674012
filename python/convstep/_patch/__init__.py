"""One call that moves a stock model's convolutions into convstep. No framework is imported here."""

from contextlib import suppress
from operator import attrgetter

import torch
from torch import nn

from .._conv3d import MATH
from .._runtime import choose
from . import language_models, ranks, video
from .families import FAMILIES
from .report import PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]


def _root(model: object) -> tuple[str, nn.Module]:
    """The module to work on, and its name in `model`."""
    if isinstance(model, nn.Module):
        return "", model
    # Wan's own repository keeps the module in a wrapper, and that in its pipelines.
    for path in ("vae", "vae.model", *(["model"] if hasattr(model, "decode") else [])):
        with suppress(AttributeError):
            if isinstance(module := attrgetter(path)(model), nn.Module):
                return path, module
    raise TypeError(
        f"model is a {type(model).__name__}, expected a torch.nn.Module or a pipeline with a vae, "
        "or a VAE's wrapper such as Wan's WanVAE"
    )


def patch(
    model: object, *, math: str = "exact", group: "torch.distributed.ProcessGroup | None" = None
) -> PatchReport:
    """Serves a model's 3 x 3 x 3 convolutions, or its causal conv1d, with convstep.

    Args:
        model: any `torch.nn.Module`; a pipeline, whose VAE is then patched; or Wan's wrapper of its VAE.
            Patching it again replaces its patch.
        math: is passed to each conv3d step.
        group: for diffusers' Wan and Qwen-Image autoencoders. Each of its ranks then decodes a band of rows.
            All must call `decode` together, with the same latents, and all get the whole clip.
    """
    choose("math", math, MATH)
    name, root = _root(model)
    if group is not None:
        ranks.check_group(group, root)
    report = PatchReport(type(model).__name__)
    if not video.has_convolutions(root) and not language_models.has_mixers(root):
        known = ", ".join([language_models.SUPPORTED, *(each.autoencoder for each in FAMILIES)])
        raise ValueError(
            f"{type(model).__name__} has nothing that convstep can patch. It supports {known}, "
            "and any other model with a 3x3x3 nn.Conv3d of stride 1"
        )
    video.patch(name, root, math, report)
    if group is not None:
        ranks.share_decodes(root, group)
    language_models.patch(name, root, report)
    return report


def unpatch(model: object) -> None:
    """Undoes `patch`. A model that is not patched is left as it is."""
    _, root = _root(model)
    video.unpatch(root)
    language_models.unpatch(root)
