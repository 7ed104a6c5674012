import sys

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


def build(family, device="cpu"):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SMALL, **CONFIGS[family])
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


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_agree_with_stock(device, family, monkeypatch):
    model, calls, native = build(family, device), [], convstep._native.conv1d_update
    monkeypatch.setattr(
        convstep._native, "conv1d_update", lambda *arguments: calls.append(native(*arguments))
    )
    want = decode(model)
    report = convstep.patch(model)
    got = decode(model)
    convstep.unpatch(model)
    assert error(got, want) < 1e-4
    assert len(calls) == 4 * len(report.served) > 0
    assert "causal_conv1d_update" in str(report)


def test_the_patch_ends_at_the_last_unpatch():
    first, second = build("lfm2"), build("lfm2")
    source = sys.modules[type(first).__module__]
    stock = source.causal_conv1d_update
    for model in (first, first, second):
        convstep.patch(model)
    convstep.unpatch(first)
    assert source.causal_conv1d_update is not stock
    convstep.unpatch(second)
    assert source.causal_conv1d_update is stock


def test_a_model_with_nothing_to_patch():
    with pytest.raises(ValueError, match=r"Mamba2, Qwen3-Next, LFM2, AutoencoderKLWan"):
        convstep.patch(torch.nn.Linear(2, 2))
