"""Tiny autoencoders, and a way to see that convstep ran, for the tests of `patch`."""

import contextlib
import copy
import functools
from collections import Counter
from unittest import mock

import convstep
import diffusers
import pytest
import torch
from convstep._patch.families import FAMILIES

MODELS = {
    family.autoencoder.removeprefix("AutoencoderKL") + "-2.2" * index: (family.autoencoder, trial.config)
    for family in FAMILIES
    for index, trial in enumerate(family.trials)
}
each_model = pytest.mark.parametrize("model", MODELS)
# In fp16, two right decodes differ by about 2e-3, and a wrong one by tenths.
TOLERANCE = 1e-2


@functools.cache
def _original(model):
    name, config = MODELS[model]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        vae = getattr(diffusers, name)(**config).eval()
        for key, parameter in vae.named_parameters():
            if "norm" in key:
                parameter.add_(torch.randn_like(parameter) * 0.3)
    convstep.patch(copy.deepcopy(vae))  # so that no test counts the calls of the family's trial
    return vae.bfloat16()


def build(model="Wan", device="cpu", dtype=torch.float16):
    """With values that bf16 holds exactly, and random norm gains."""
    return torch.nn.Module.to(copy.deepcopy(_original(model)), device, dtype)


def twins(model="Wan", device="cpu", dtype=torch.float16):
    """A stock VAE, and a patched one with the same weights."""
    stock, patched = build(model, device, dtype), build(model, device, dtype)
    convstep.patch(patched)
    return stock, patched


def latents(device="cpu", dtype=torch.float16, shape=(1, 4, 3, 2, 3)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(device, dtype)


def decode(vae, z):
    torch.manual_seed(0)  # for dropout
    return vae.decode(z).sample


def encode(vae, x):
    torch.manual_seed(0)
    return vae.encode(x).latent_dist.parameters


def convs(module):
    return {
        name: each
        for name, each in module.named_modules()
        if isinstance(each, torch.nn.Conv3d) and (each.kernel_size, each.stride) == ((3, 3, 3), (1, 1, 1))
    }


@contextlib.contextmanager
def counting():
    """Counts the library's calls by kind: "3x3x3" and "1x3x3", their fusions, "norm" and "norm_silu"."""
    calls, conv3d, norm_silu = Counter(), convstep._native.conv3d, convstep._native.norm_silu

    def count_conv3d(*arguments):
        if arguments[0] is None:  # only a check of fake tensors
            return
        x, _, _, weight, _, residual, y = arguments[2:9]
        if weight.shape[2] == 1:
            calls["1x3x3"] += 1
        else:
            calls["3x3x3"] += 1
            calls["residual"] += residual is not None
            calls["padding"] += x.shape[3:] == y.shape[3:]
            calls["channels-last"] += y.stride(1) == 1
        conv3d(*arguments)

    def count_norm(*arguments):
        calls["norm_silu" if arguments[5] else "norm"] += arguments[0] is not None
        norm_silu(*arguments)

    with mock.patch.multiple(convstep._native, conv3d=count_conv3d, norm_silu=count_norm):
        yield calls


def count(vae, z):
    with counting() as calls:
        decode(vae, z)
    return +calls
