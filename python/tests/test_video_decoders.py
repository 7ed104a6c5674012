import copy
import re
import runpy
import subprocess
import sys
from pathlib import Path

import accelerate
import convstep
import diffusers
import pytest
import torch
from convstep.integrations import video_decoders
from diffusers.hooks import apply_group_offloading
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from oracles import error

EXAMPLES = Path(__file__).parents[2] / "examples"
MODELS = [(name, config) for name, configs in video_decoders.FAMILIES.items() for config in configs]
each_model = pytest.mark.parametrize(("name", "config"), MODELS, ids=[name for name, _ in MODELS])


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def build(name=MODELS[0][0], config=MODELS[0][1], device="cpu"):
    """In fp32, with values that bf16 holds exactly, and random norm gains."""
    vae = getattr(diffusers, name)(**config).eval()
    for key, parameter in vae.named_parameters():
        if "norm" in key:
            parameter.add_(torch.randn_like(parameter) * 0.3)
    batch = 1 if name.endswith("15") else 2  # stock HunyuanVideo 1.5 cannot decode a batch
    return vae.bfloat16().float().to(device), torch.randn(batch, 4, 3, 3, 4).bfloat16().to(device)


def decode(vae, latents):
    return vae.decode(latents.to(vae.dtype)).sample


def patched(device="cpu"):
    vae, latents = build(device=device)
    convstep.patch(vae.bfloat16())
    return vae, latents


@each_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_is_as_close_to_fp32_as_stock(device, name, config, dtype):
    vae, latents = build(name, config, device)
    want, keys, parameters = decode(vae, latents), list(vae.state_dict()), list(vae.to(dtype).parameters())
    stock = decode(vae, latents)
    report = convstep.patch(vae)
    got = decode(vae, latents)
    assert error(got, want) <= 1.1 * error(stock, want)
    for part in (
        lambda v: v[:, :, [0, -1]],
        lambda v: torch.cat([v[..., [0, -1]].flatten(), v[..., [0, -1], :].flatten()]),
    ):
        assert error(part(got), part(want)) <= 1.1 * error(part(stock), part(want))
    convs = [
        key
        for key, m in vae.decoder.named_modules(prefix="decoder")
        if getattr(m, "kernel_size", 0) == (3, 3, 3)
    ]
    assert set(convs) <= set(report.served)
    assert list(vae.state_dict()) == keys
    assert all(a is b for a, b in zip(vae.parameters(), parameters, strict=True))
    convstep.unpatch(vae)
    assert torch.equal(decode(vae, latents), stock)


def test_tiling_slicing_encoding_and_fast_math(device):
    vae, latents = build(device=device)
    vae.spatial_compression_ratio = 4
    vae.enable_tiling(12, 12, 8, 8)
    vae.enable_slicing()
    want = decode(vae, latents)
    encoded = vae.bfloat16().encode(want[:1, :, :1].bfloat16()).latent_dist.mean
    convstep.patch(vae, math="fast")
    assert error(decode(vae, latents), want) < 2e-2
    assert torch.equal(vae.encode(want[:1, :, :1].bfloat16()).latent_dist.mean, encoded)


def test_follows_new_weights_types_and_copies(device):
    (vae, latents), (other, _) = patched(), build(device=device)
    twin, before = copy.deepcopy(vae), decode(vae, latents)
    vae.load_state_dict(other.state_dict())
    assert error(decode(vae.to(device).half(), latents.to(device)), decode(other, latents.to(device))) < 3e-3
    assert torch.equal(decode(twin, latents), before)


@each_model
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    "offload",
    [
        accelerate.cpu_offload,
        lambda vae, device: apply_group_offloading(vae, device, offload_type="leaf_level"),
    ],
    ids=["accelerate", "diffusers"],
)
def test_offloading(device, name, config, patch_first, offload):
    vae, latents = build(name, config, device)
    convstep.patch(vae.bfloat16())
    want = decode(vae, latents[:1])
    if not patch_first:
        convstep.unpatch(vae)
    offload(vae.cpu(), torch.device(device))
    if not patch_first:
        convstep.patch(vae)
    assert torch.equal(vae.decode(latents[:1]).sample, want)


def test_hooks_fire_once_a_chunk_and_see_stock_outputs():
    vae, latents = build()
    block, seen = vae.decoder.up_blocks[0].resnets[0], []
    for module in (block, block.norm1, block.conv2):
        module.register_forward_hook(lambda module, inputs, output: seen.append(output.float()))
    decode(vae, latents)
    convstep.patch(vae.bfloat16())
    decode(vae, latents)
    assert len(seen) == 2 * 3 * 3
    assert all(error(got, want) < 3e-2 for got, want in zip(seen[9:], seen[:9], strict=True))


def test_an_interrupted_decode_leaves_no_cache():
    vae, latents = patched()
    want = decode(vae, latents)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = vae.decoder.up_blocks[-1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        decode(vae, latents)
    hook.remove()
    assert all(cache is None for cache in vae._feat_map)
    assert torch.equal(decode(vae, latents), want)


def test_gradients_fp32_and_subclasses_stay_stock():
    class Doubled(wan.WanCausalConv3d):
        def forward(self, x, cache_x=None):
            return 2 * super().forward(x, cache_x)

    vae, latents = build()
    vae.decoder.mid_block.resnets[0].conv1.__class__ = Doubled
    want, report = decode(vae, latents), convstep.patch(vae)
    assert report.left["decoder.mid_block.resnets.0.conv1"] == "it has a forward of its own"
    with pytest.warns(UserWarning, match="bfloat16") as warnings:
        assert torch.equal(decode(vae, latents), want)
    assert len(warnings) == 1
    assert error(decode(vae.bfloat16(), latents), want) < 2e-2
    with torch.enable_grad(), pytest.warns(UserWarning, match="no_grad"):
        decode(vae, latents[:1, :, :1]).sum().backward()
    assert vae.decoder.conv_in.weight.grad.any()


def test_a_changed_diffusers_is_refused(monkeypatch):
    stock = wan.WanResidualBlock.forward
    monkeypatch.setattr(
        wan.WanResidualBlock, "forward", lambda self, x, **stream: stock(self, x, **stream) - x[:, :1]
    )
    video_decoders._check_family.cache_clear()
    with pytest.raises(RuntimeError, match="has changed AutoencoderKLWan"):
        convstep.patch(build()[0])


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], check=True, capture_output=True, text=True, timeout=300
    ).stdout


def test_importing_convstep_imports_no_framework():
    assert (
        python("-c", "import convstep, sys; print({'diffusers', 'transformers', 'vllm'} & set(sys.modules))")
        == "set()\n"
    )


def test_the_streaming_example_equals_a_whole_decode(device):
    vae, latents = patched(device)
    chunks = runpy.run_path(EXAMPLES / "stream_video.py")["decode_stream"](vae, latents.split(1, dim=2))
    assert torch.equal(torch.cat(list(chunks), 2), decode(vae, latents))


def test_the_decode_example_loads_a_folder(tmp_path):
    build()[0].save_pretrained(tmp_path / "vae")
    output = python(EXAMPLES / "decode_video.py", "--model", tmp_path, "--size", "5", "16", "16")
    stock, exact, fast = map(float, re.findall(r"(\S+) from fp32", output))
    assert exact <= 1.1 * stock
    assert max(exact, fast) < 3e-2


def test_rows_split_over_two_ranks():
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29641",
    ]
    assert python(*launch, EXAMPLES / "split_rows.py").count("equals the unsplit result: True") == 2
