import pickle
import sys
import types

import convstep
import pytest
import torch
import transformers
from oracles import error

SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
ATTENTION = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIGS = {
    "mamba2": {"num_heads": 4, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 4},
    "qwen3_next": ATTENTION
    | {
        "head_dim": 16,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_only_layers": [0, 1],
    },
    "lfm2": ATTENTION | {"layer_types": ["conv", "full_attention"]},
}


def build(family, device="cpu", **options):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SMALL, **CONFIGS[family], **options)
    )
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model.to(device).eval()


def decode(model):
    prompt = torch.arange(10, device=model.device).view(2, 5)
    options = {
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
        "eos_token_id": None,
    }
    return torch.stack(
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=5, **options).logits
    )


@pytest.fixture
def calls(monkeypatch):
    """Has an entry for each step that the library runs."""
    calls, native = [], convstep._native.conv1d_update

    def count(context, *arguments):
        native(context, *arguments)
        if context is not None:  # else it only checked fake tensors
            calls.append(context)

    monkeypatch.setattr(convstep._native, "conv1d_update", count)
    return calls


def source_of(model):
    return sys.modules[type(model).__module__]


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_agree_with_stock(device, family, calls):
    model = build(family, device)
    want = decode(model)
    report = convstep.patch(model)
    got = decode(model)
    convstep.unpatch(model)
    assert error(got, want) < 1e-4
    assert len(calls) == 4 * len(report.served) > 0
    assert "causal_conv1d_update" in str(report)


def test_the_patch_ends_at_the_last_unpatch(calls):
    first, second = build("lfm2"), build("lfm2")
    stock = source_of(first).causal_conv1d_update
    for model in (first, first, second):
        convstep.patch(model)
    convstep.unpatch(first)
    decode(second)
    convstep.unpatch(second)
    decode(second)
    assert len(calls) == 4
    assert source_of(first).causal_conv1d_update is stock
    assert "forward" not in vars(stock)


def test_unpatch_works_beneath_a_wrapper(calls, monkeypatch):
    model = build("lfm2")
    source, stock = source_of(model), source_of(model).causal_conv1d_update
    monkeypatch.setattr(source, "causal_conv1d_update", lambda *call, **more: stock(*call, **more))
    convstep.patch(model)
    ours = source.causal_conv1d_update
    source.causal_conv1d_update = wrapper = lambda *call, **more: ours(*call, **more)
    convstep.unpatch(model)
    decode(model)
    assert source.causal_conv1d_update is wrapper
    assert not calls


def test_models_can_be_unpickled_while_one_is_patched(calls):
    model = build("mamba2")
    want = decode(model)
    convstep.patch(model)
    got = decode(pickle.loads(pickle.dumps(model)))
    convstep.unpatch(model)
    assert error(got, want) < 1e-4
    assert calls


def test_the_replacement_compiles_whole(calls):
    model = build("lfm2")
    source = source_of(model)
    convstep.patch(model)
    step = torch.compile(lambda *call: source.causal_conv1d_update(*call), backend="eager", fullgraph=True)
    y = step(torch.ones(1, 2, 1), torch.ones(1, 2, 3), torch.ones(2, 3))
    convstep.unpatch(model)
    assert (y.flatten().tolist(), len(calls)) == ([3, 3], 1)


def test_seven_taps_are_reported_and_run_stock(calls):
    model = build("lfm2", conv_L_cache=7)
    want, report = decode(model), convstep.patch(model)
    with pytest.warns(UserWarning, match="7 taps") as caught:
        assert torch.equal(decode(model), want)
    convstep.unpatch(model)
    assert sum("convstep" in str(each.message) for each in caught) == 1
    assert "7 taps" in report.left["model.layers.0.conv"]
    assert not report.served
    assert not calls


def test_a_mixer_that_binds_the_function_itself(calls, monkeypatch):
    """As Qwen3-Next's does up to transformers 5.14. The others then call it only on a path of their own."""
    qwen, lfm2 = build("qwen3_next"), build("lfm2")
    for model in (qwen, lfm2):
        monkeypatch.setattr(source_of(model), "is_fast_path_available", True, raising=False)
    mixer, stock = qwen.model.layers[0].linear_attn, source_of(qwen).causal_conv1d_update
    vars(mixer)["causal_conv1d_update"] = stock
    assert convstep.patch(qwen).served
    y = mixer.causal_conv1d_update(torch.ones(1, 2, 1), torch.ones(1, 2, 4), torch.ones(2, 4), None, None)
    assert (y.flatten().tolist(), len(calls)) == ([4, 4], 1)
    convstep.unpatch(qwen)
    assert mixer.causal_conv1d_update is stock
    with pytest.warns(UserWarning, match="do not all go through"):
        assert not convstep.patch(lfm2).served


def test_a_kernelized_mixer_is_reported():
    model, replaced = build("lfm2"), types.SimpleNamespace(forward=None)
    vars(model.model.layers[0].conv)["_kernel_funcs"] = {"causal_conv1d_forward": replaced}
    with pytest.warns(UserWarning, match="kernelize"):
        assert "kernelize" in convstep.patch(model).left["model.layers.0.conv"]


def test_a_model_with_nothing_to_patch():
    with pytest.raises(ValueError, match=r"Mamba2, Qwen3-Next, LFM2, AutoencoderKLWan"):
        convstep.patch(torch.nn.Linear(2, 2))
