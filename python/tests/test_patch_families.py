"""The fused tier on models that are used as their library means them to be."""

import inspect
import subprocess
import sys
import warnings

import accelerate
import convstep
import diffusers
import pytest
import torch
from convstep._patch import guard, trial
from diffusers.hooks import apply_group_offloading
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from oracles import error
from vaes import TOLERANCE, build, convs, count, counting, decode, each_model, encode, latents, twins

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("error:convstep")]


@each_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_is_as_close_to_fp32_as_stock(device, model, dtype):
    z = latents(device, dtype, (12, 4, 3, 2, 3))  # one tiny clip's error is too much a matter of luck
    exact, vae = build(model, device, torch.float32), build(model, device, dtype)
    exact.use_slicing = vae.use_slicing = model == "HunyuanVideo15"  # its stock attention takes no batch
    want = decode(exact, z.float())
    stock, keys, parameters = decode(vae, z), list(vae.state_dict()), list(vae.parameters())
    classes = [type(each) for each in vae.modules()]
    report = convstep.patch(vae)
    got = decode(vae, z)
    assert got.is_contiguous()
    for part in (
        lambda v: v,
        lambda v: v[:, :, [0, -1]],
        lambda v: torch.cat([v[..., [0, -1]].flatten(), v[..., [0, -1], :].flatten()]),
    ):
        assert error(part(got), part(want)) <= 1.1 * error(part(stock), part(want))
    assert {"decoder", *convs(vae)} <= set(report.served)
    assert list(vae.state_dict()) == keys
    assert all(a is b for a, b in zip(vae.parameters(), parameters, strict=True))
    convstep.unpatch(vae)
    assert [type(each) for each in vae.modules()] == classes
    assert torch.equal(decode(vae, z), stock)


@each_model
def test_every_layer_is_fused(device, model):
    vae = twins(model, device)[1]
    chunks = 3 if hasattr(vae, "clear_cache") else 1
    layers = chunks * len(convs(vae.decoder))
    blocks = chunks * sum(hasattr(each, "conv2") for each in vae.decoder.modules())
    calls = count(vae, latents(device))
    assert (calls["3x3x3"], calls["padding"], calls["residual"]) == (layers, layers, blocks)
    if model != "HunyuanVideo":
        assert (calls["channels-last"], calls["norm_silu"]) == (layers, 2 * blocks + chunks)
    assert calls["1x3x3"] == (6 if chunks == 3 else 0)


def test_tiling_slicing_and_fast_math_with_one_guard_for_each_decode(device, monkeypatch):
    (stock, vae), z = twins(device=device), latents(device, shape=(2, 4, 2, 3, 4))
    for each in (stock, vae):
        each.spatial_compression_ratio = 4
        each.enable_tiling(12, 12, 8, 8)
        each.enable_slicing()
    convstep.patch(vae, math="Fast")
    walks, walk = [], guard._obstacle_among
    monkeypatch.setattr(guard, "_obstacle_among", lambda modules: walks.append(walk(modules)))
    with counting() as calls:
        assert error(decode(vae, z), decode(stock, z)) < TOLERANCE
    assert len(walks) == len(z)
    assert calls["channels-last"] == 2 * 4 * 2 * len(convs(vae.decoder))  # slices, tiles and chunks


@pytest.mark.parametrize("model", ["Wan", "Wan-2.2", "QwenImage"])
def test_an_encoder_is_fused(device, model):
    stock, vae = twins(model, device)
    clip = latents(device, shape=(2, 3, 9, 8, 12))
    with counting() as calls:
        got = encode(vae, clip)
    assert error(got, encode(stock, clip)) < TOLERANCE
    assert got.is_contiguous()
    assert calls["3x3x3"] == calls["channels-last"] == 3 * len(convs(vae.encoder))


def test_a_decoder_alone_and_a_pipeline(tmp_path):
    class Pipeline(diffusers.DiffusionPipeline):
        def __init__(self, vae: diffusers.AutoencoderKLWan):
            self.register_modules(vae=vae)

    pipe, z = Pipeline(build()), latents()
    assert "vae.decoder.conv_in" in convstep.patch(pipe).served
    whole = count(pipe.vae, z)
    assert Pipeline.from_pipe(pipe, dtype=torch.float16).vae is pipe.vae
    Pipeline(pipe.vae).save_pretrained(tmp_path)
    assert Pipeline.load_config(tmp_path)["vae"] == ["diffusers", "AutoencoderKLWan"]
    assert (
        error(decode(type(build()).from_pretrained(tmp_path / "vae").half(), z), decode(pipe.vae, z))
        < TOLERANCE
    )
    convstep.unpatch(pipe)
    assert not count(pipe.vae, z)
    assert "conv_in" in convstep.patch(pipe.vae.decoder).served
    assert count(pipe.vae, z) == whole
    with pytest.raises(TypeError, match="pipeline with a vae"):
        convstep.patch("Wan")


def test_a_patched_module_has_the_signature_of_its_class():
    stock, vae = twins()
    for theirs, ours in zip(stock.modules(), vae.modules(), strict=True):
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)
    assert repr(vae) == repr(stock)


OFFLOADS = {
    "sequential": accelerate.cpu_offload,
    "leaf": lambda vae, device: apply_group_offloading(vae, device, offload_type="leaf_level"),
    "block": lambda vae, device: apply_group_offloading(
        vae.decoder, device, num_blocks_per_group=1, exclude_kwargs=["feat_cache", "feat_idx"]
    ),
    "casting": lambda vae, device: vae.to(device).enable_layerwise_casting(
        torch.float8_e4m3fn, torch.float16
    ),
}


@pytest.mark.parametrize("model", ["Wan", "HunyuanVideo", "HunyuanVideo15"])
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading_and_casting_lose_no_fusion(device, model, patch_first, offload):
    (stock, vae), z = twins(model), latents(device)
    fused = count(vae, latents())
    if not patch_first:
        convstep.unpatch(vae)
    for each in (stock, vae):
        OFFLOADS[offload](each, torch.device(device))
        if offload == "block" and hasattr(each, "post_quant_conv"):
            each.post_quant_conv.to(device)
    if not patch_first:
        assert "decoder" in convstep.patch(vae).served
    want = decode(stock, z)
    with counting() as calls:
        assert error(decode(vae, z), want) < TOLERANCE
    assert +calls == fused
    for ours, theirs in zip(vae.parameters(), stock.parameters(), strict=True):
        assert (ours.device, ours.dtype) == (theirs.device, theirs.dtype)
    convstep.unpatch(vae)
    assert torch.equal(decode(vae, z), want)


@pytest.mark.parametrize("model", ["Wan", "HunyuanVideo15"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_autocast_computes_in_its_own_type(device, model, stored):
    (stock, vae), z = twins(model, device, stored), latents(device)
    with torch.autocast(device, torch.float16), counting() as calls:
        got, want = decode(vae, z), decode(stock, z)
    assert got.dtype == want.dtype
    assert error(got, want) < 2 * TOLERANCE  # stock's norm may round to bf16
    assert calls["padding"] == len(convs(vae.decoder)) * (3 if model == "Wan" else 1)


@pytest.mark.parametrize("model", ["Wan", "HunyuanVideo15"])
def test_fp32_and_gradients_run_stock_with_one_warning(model):
    stock, vae = twins(model, dtype=torch.float32)
    assert "once it computes in bf16" in convstep.patch(vae).served["decoder.conv_in"]
    z = latents(dtype=torch.float32)
    with pytest.warns(UserWarning, match="bfloat16") as caught:
        assert torch.equal(decode(vae, z), decode(stock, z))
    assert len(caught) == 1
    with torch.enable_grad(), pytest.warns(UserWarning, match="no_grad") as caught:
        decode(vae.half(), z[:, :, :1].half()).sum().backward()
    assert len(caught) == 1
    assert all(each.grad.any() for each in convs(vae.decoder).values() for each in each.parameters())
    with torch.enable_grad():
        assert count(vae.requires_grad_(False), z.half())["residual"]


def test_the_report_goes_by_the_type_that_convolutions_compute_in():
    def are_conditional(vae):
        return {"once it computes in bf16" in text for text in convstep.patch(vae).served.values()}

    mixed, cast = build("HunyuanVideo"), build(dtype=torch.float32)
    mixed.decoder.conv_norm_out.float()
    cast.enable_layerwise_casting(torch.float16, torch.float32)
    assert are_conditional(mixed) == {False}
    assert are_conditional(cast) == are_conditional(build(dtype=torch.float64)) == {True}


def test_an_interrupted_decode_leaves_no_cache():
    vae, z = twins()[1], latents()
    want = decode(vae, z)

    def interrupt(*_):
        raise KeyboardInterrupt

    hook = vae.decoder.up_blocks[-1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        decode(vae, z)
    hook.remove()
    assert all(cache is None for cache in vae._feat_map)
    assert torch.equal(decode(vae, z), want)


@pytest.fixture
def untried(monkeypatch):
    vae = build()
    monkeypatch.setattr(trial, "_passed", set())
    return vae


@pytest.mark.parametrize(
    "context",
    [
        accelerate.init_empty_weights,
        torch.inference_mode,
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu", torch.float16),
        torch._subclasses.FakeTensorMode,
    ],
    ids=["empty weights", "inference", "meta", "autocast", "fake"],
)
def test_the_first_patch_works_in_any_context(untried, context):
    seed = torch.get_rng_state()
    with context():
        report = convstep.patch(untried)
    assert "decoder" in report.served
    assert torch.equal(torch.get_rng_state(), seed)


def test_a_diffusers_without_wan_22(untried, monkeypatch):
    constructor = wan.AutoencoderKLWan.__init__

    def older(self, base_dim, z_dim, dim_mult, num_res_blocks, temperal_downsample):
        constructor(self, base_dim, None, z_dim, dim_mult, num_res_blocks, [], temperal_downsample)

    monkeypatch.setattr(wan.AutoencoderKLWan, "__init__", older)
    assert "decoder" in convstep.patch(untried).served


@pytest.mark.parametrize(
    "signature", ["x, feat_cache=None, feat_idx=None", "x, feat_cache, feat_idx, gain=1"]
)
def test_a_changed_diffusers_gets_the_plain_tier(untried, monkeypatch, signature):
    monkeypatch.setattr(wan, "former", wan.WanResidualBlock.forward, raising=False)
    result = "-former(self, x, feat_cache, feat_idx)"
    source = f"class WanResidualBlock:\n def forward(self, {signature}): return {result}"
    newer = {}
    exec(source, vars(wan), newer)
    monkeypatch.setattr(wan.WanResidualBlock, "forward", newer["WanResidualBlock"].forward)
    want = decode(untried, latents())
    with pytest.warns(UserWarning, match="has changed AutoencoderKLWan"):
        assert "has changed" in convstep.patch(untried).left["decoder"]
    with counting() as calls:
        assert error(decode(untried, latents()), want) < TOLERANCE
    assert +calls == {"3x3x3": 3 * len(convs(untried.decoder))}


@pytest.mark.parametrize("model", ["Wan", "HunyuanVideo"])
def test_compiles_whole(device, model):
    (stock, vae), z = twins(model, device), latents(device, shape=(1, 4, 2, 2, 3))
    for up_block in (*stock.decoder.up_blocks, *vae.decoder.up_blocks):
        del up_block.resnets[1:]  # each takes a second to compile
    with counting() as calls:
        got = torch.compile(vae.decode, backend="aot_eager", fullgraph=True)(z).sample
    assert error(got, decode(stock, z)) < TOLERANCE
    assert got.is_contiguous()
    assert calls["residual"] == count(vae, z)["residual"]


def test_each_class_has_its_own_limit_of_recompilations():
    block, x = twins()[1].decoder.mid_block.resnets[0], latents(shape=(1, 16, 1, 2, 3))
    torch.compiler.reset()
    with torch._dynamo.config.patch(recompile_limit=1):
        for layer in (block.norm1, block.conv1):
            layer.compile(backend="eager", fullgraph=True)
            assert torch.equal(layer(x), layer.forward(x))


def test_exports():
    class Decode(torch.nn.Module):
        def __init__(self, decoder):
            super().__init__()
            self.decoder = decoder

        def forward(self, z):
            return self.decoder(z, feat_cache=[None] * 32, feat_idx=[0])

    (stock, vae), z = twins(), latents(shape=(1, 4, 1, 2, 3))
    exported = torch.export.export(Decode(vae.decoder), (z,)).module()
    with counting() as calls:
        assert error(exported(z), Decode(stock.decoder)(z)) < TOLERANCE
    assert calls["3x3x3"] == len(convs(vae.decoder))


def test_a_fallback_compiles_whole_and_warns():
    stock, vae = twins(dtype=torch.float32)
    x = torch.randn(1, 16, 1, 2, 3)
    block = torch.compile(vae.decoder.mid_block.resnets[0], backend="eager", fullgraph=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(block(x), stock.decoder.mid_block.resnets[0](x))
    assert sum("bfloat16" in str(each.message) for each in caught) == 1


def test_importing_convstep_imports_no_framework():
    code = (
        "import convstep, sys; print({'accelerate', 'diffusers', 'transformers', 'vllm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
