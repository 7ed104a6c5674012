"""Whatever its owner does to a patched model, it computes what a stock twin does after the same edits."""

import contextlib
import copy
import functools
import gc
import io
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import accelerate
import convstep
import peft
import pytest
import torch
from diffusers.hooks import HookRegistry, ModelHook, apply_group_offloading, apply_layerwise_casting
from oracles import error
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves
from vaes import MODELS, TOLERANCE, build, clip, convs, count, counting, decode, encode, latents, twins

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:convstep")]

# Each edit takes an encoder or a decoder, and a way to choose among its modules, which picks alike for both
# twins. One that reaches beyond the model returns a context, within which it holds.
EDITS = {}


def edit(function):
    EDITS[function.__name__] = function
    return function


class Inapplicable(Exception):
    pass


class Picker(random.Random):
    def __call__(self, coder, wanted):
        found = [each for name, each in coder.named_modules() if wanted(each) and "lora" not in name]
        if not found:
            raise Inapplicable
        return self.choice(found)


def middle(coder):
    return coder.mid_block if hasattr(coder, "mid_block") else coder.block_in


def on_clip(function, y):
    """Some modules return their caches too."""
    return (function(y[0]), *y[1:]) if isinstance(y, tuple) else function(y)


def is_called(module):
    return not isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.ParameterDict, Halved))


def is_conv(module):
    return isinstance(module, nn.Conv3d) and module.kernel_size == (3, 3, 3)


def is_block(module):
    return hasattr(module, "conv2")


def is_part(module):
    """Of the kinds that the executor runs without calling them."""
    kind = type(module).__name__
    return (
        is_conv(module)
        or is_block(module)
        or kind.endswith(("Conv3d", "RMS_norm", "RMSNorm", "GroupNorm", "Norm3D", "SiLU", "Dropout"))
    )


def has(name):
    return lambda module: name in vars(module) or name in module._modules


class Halved(nn.Module):
    def forward(self, x):
        return x / 2


@edit
def forward_hook(coder, pick):
    pick(coder, is_part).register_forward_hook(lambda module, inputs, y: on_clip(lambda y: -0.7 * y, y))


@edit
def pre_hook(coder, pick):
    pick(coder, is_part).register_forward_pre_hook(lambda module, inputs: (inputs[0].flip(-1), *inputs[1:]))


@edit
def hook_on_any_module(coder, pick):
    pick(coder, is_called).register_forward_hook(lambda module, inputs, y: on_clip(lambda y: y.flip(-1), y))


@edit
def hook_that_needs_stock_layout(coder, pick):
    conv = middle(coder).resnets[0].conv2  # after the attention, stock's layout depends on the device
    conv.register_forward_hook(
        lambda module, inputs, y: on_clip(lambda y: y.view(-1).roll(1).view(y.shape), y)
    )


@edit
def hook_that_edits_between_chunks(coder, pick):
    conv = pick(coder, is_conv)

    def add_another(*_):
        conv.register_forward_hook(lambda module, inputs, y: -y)

    pick.choice([coder, middle(coder)]).register_forward_pre_hook(add_another)


@edit
def global_hook(coder, pick):
    return lambda: nn.modules.module.register_module_forward_hook(
        lambda module, inputs, y: -y if isinstance(module, nn.Conv3d) else None
    )


@edit
def global_pre_hook(coder, pick):
    return lambda: nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: -inputs[0] if isinstance(module, nn.SiLU) else None
    )


@edit
def diffusers_hook(coder, pick):
    class Negate(ModelHook):
        def post_forward(self, module, output):
            return on_clip(torch.neg, output)

    HookRegistry.check_if_exists_or_initialize(pick(coder, is_part)).register_hook(
        Negate(), str(pick.random())
    )


@edit
def accelerate_hook(coder, pick):
    class Negate(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return on_clip(torch.neg, output)

    accelerate.hooks.add_hook_to_module(pick(coder, is_part), Negate(), append=True)


def negated(function):
    return functools.wraps(function)(
        lambda *arguments, **keywords: on_clip(torch.neg, function(*arguments, **keywords))
    )


@edit
def wrapped_forward(coder, pick):
    module = pick(coder, is_part)
    module.forward = negated(module.forward)


@edit
def wrapped_conv_forward(coder, pick):
    conv = pick(coder, is_conv)
    conv._conv_forward = negated(conv._conv_forward)


@edit
def monkeypatched_class(coder, pick):
    mro = type(pick(coder, is_part)).__mro__
    kind = next(each for each in mro if "forward" in vars(each) and "_convstep_stock" not in vars(each))
    return lambda: mock.patch.object(kind, "forward", negated(kind.forward))


@edit
def monkeypatched_torch(coder, pick):
    kind, name = pick.choice([(nn.Conv3d, "forward"), (nn.Conv3d, "_conv_forward"), (nn.SiLU, "forward")])
    return lambda: mock.patch.object(kind, name, negated(getattr(kind, name)))


@edit
def subclassed(coder, pick):
    module = pick(coder, lambda each: is_part(each) and not parametrize.is_parametrized(each))

    class Negated(type(module)):
        def forward(self, *arguments, **keywords):
            return on_clip(torch.neg, super().forward(*arguments, **keywords))

    if "forward" in vars(module):
        raise Inapplicable  # its hooks hold the former class's forward
    module.__class__ = Negated


@edit
def circular_frames(coder, pick):
    pick(
        coder, lambda each: isinstance(each, nn.Conv2d) and each.kernel_size == (3, 3)
    ).padding_mode = "circular"


@edit
def pad_mode(coder, pick):
    pick(
        coder,
        lambda each: (
            is_conv(getattr(each, "conv", None))
            and has("time_causal_padding")(each)
            and not has("time_pad")(each)
        ),
    ).pad_mode = "constant"


@edit
def shifted_padding(coder, pick):
    conv = pick(coder, lambda each: is_conv(each) and has("_padding")(each))
    conv._padding = (2, 0, 1, 1, 2, 0)


@edit
def norm_attribute(coder, pick):
    setattr(pick(coder, has("channel_first")), *pick.choice([("scale", 1.5), ("bias", 0.5)]))


@edit
def epsilon(coder, pick):
    pick(coder, lambda each: has("eps")(each) and is_part(each)).eps = 0.5


@edit
def groups(coder, pick):
    pick(coder, has("num_groups")).num_groups = 1


@edit
def norm_gain(coder, pick):
    norm = pick(coder, lambda each: has("elementwise_affine")(each) and "forward" not in vars(each))
    ((block, name),) = [
        (each, name) for each in coder.modules() for name, child in each.named_children() if child is norm
    ]
    conv = {"norm1": "conv1", "norm2": "conv2", "norm3": "conv1", "norm_out": "conv_out"}[name]
    norm.weight = nn.Parameter(
        -torch.ones(getattr(block, conv).in_channels).to(next(coder.parameters()).device).half()
    )


@edit
def causality(coder, pick):
    layer = pick(coder, lambda each: has("is_causal")(each) and not has("processor")(each))
    layer.is_causal = not layer.is_causal


@edit
def padding_mode(coder, pick):
    conv = pick(coder, lambda each: is_conv(each) and any(each.padding))
    conv.padding_mode = pick.choice(["replicate", "circular"])


@edit
def replaced_helper(coder, pick):
    names = ["fake_context_parallel_forward", "_dcae_upsample_rearrange", "_dcae_downsample_rearrange"]
    module = pick(coder, lambda each: any(hasattr(each, name) for name in names))
    name = next(name for name in names if hasattr(module, name))
    setattr(module, name, negated(getattr(module, name)))


@edit
def upsampling_factor(coder, pick):
    pick(coder, has("upsample_factor")).upsample_factor = (1, 2, 2)


@edit
def upsampling_mode(coder, pick):
    pick(coder, has("scale_factor")).mode = "bilinear"


@edit
def activation(coder, pick):
    pick(coder, has("nonlinearity")).nonlinearity = nn.Tanh()


@edit
def dropout(coder, pick):
    block = middle(coder).resnets[0]  # as above, since the draws follow the layout
    if type(getattr(block, "dropout", None)) is not nn.Dropout:
        raise Inapplicable
    block.dropout.train().p = 0.3


@edit
def replaced_dropout(coder, pick):
    pick(coder, lambda each: is_block(each) and has("dropout")(each)).dropout = nn.Softplus()


@edit
def replaced_norm(coder, pick):
    pick(coder, lambda each: is_block(each) and not has("conv_y")(each.norm2)).norm2 = Halved()


@edit
def replaced_shortcut(coder, pick):
    middle(coder).resnets[-1].conv_shortcut = pick.choice([nn.AdaptiveAvgPool3d(1), nn.ReLU(True)])


def has_own_weight(module):
    weight = module._parameters.get("weight") if is_conv(module) else None
    return weight is not None and "forward" not in vars(module)


@edit
def fresh_conv(coder, pick):
    old = pick(coder, has_own_weight)
    kind = next(each for each in type(old).__mro__ if "__init__" in vars(each))
    padding = old._padding[0] if hasattr(old, "_padding") else old.padding
    new = kind(old.in_channels, old.out_channels, 3, old.stride, padding).to(old.weight)
    name = next(name for name, each in coder.named_modules() if each is old)
    coder.set_submodule(name, new)


@edit
def weight_in_place(coder, pick):
    pick(coder, has_own_weight).weight.data.mul_(-1)


@edit
def no_bias(coder, pick):
    pick(coder, has_own_weight).bias = None


@edit
def parametrization(coder, pick):
    parametrize.register_parametrization(pick(coder, has_own_weight), "weight", Halved())


@edit
def lora(coder, pick):
    conv = pick(coder, lambda each: has_own_weight(each) and not hasattr(each, "_padding"))
    name = next(name for name, each in coder.named_modules() if each is conv)
    if hasattr(coder, "peft_config"):
        raise Inapplicable
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[name], init_lora_weights=False), coder)


def unhooked_layers(coder, pick):
    block = pick(coder, is_block)
    if any("forward" in vars(each) or parametrize.is_parametrized(each) for each in block.modules()):
        raise Inapplicable
    return block.conv1, next(block.conv1.parameters())


@edit
def sequential_offload(coder, pick):
    conv, weight = unhooked_layers(coder, pick)
    accelerate.cpu_offload(conv, weight.device)


@edit
def leaf_offload(coder, pick):
    conv, weight = unhooked_layers(coder, pick)
    apply_group_offloading(conv, weight.device, offload_type="leaf_level")


@edit
def casting(coder, pick):
    conv, weight = unhooked_layers(coder, pick)
    apply_layerwise_casting(conv, torch.float8_e4m3fn, weight.dtype, skip_modules_pattern=None)


class Case:
    """One coder of one model."""

    def __init__(self, model, coder):
        self.model, self.coder = model, coder

    def __repr__(self):
        return f"{self.model}'s {self.coder}"

    def apply(self, name, seed, vae, contexts):
        torch.manual_seed(seed)
        context = EDITS[name](getattr(vae, self.coder), Picker(seed))
        contexts += [context] if context else []

    def run(self, vae, device, contexts=()):
        with contextlib.ExitStack() as stack:
            for context in contexts:
                stack.enter_context(context())
            if self.coder == "encoder":
                return encode(vae, clip(self.model, device))
            return decode(vae, latents(device, shape=(1, 4, 2, 2, 3)))


CASES = [Case(model, coder) for model in MODELS for coder in ("encoder", "decoder")]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_after_or_before_the_patch(device, name):
    """Each edit meets three coders that it changes, and each coder several edits."""
    applied = 0
    for seed, case in enumerate(random.Random(name).sample(CASES, len(CASES))):
        stock, contexts = build(case.model, device), []
        try:
            case.apply(name, seed, stock, contexts)
        except Inapplicable:
            continue
        before, after = twins(case.model, device)
        unedited = case.run(after, device)
        for vae in (after, before):
            case.apply(name, seed, vae, [])
        convstep.patch(before)
        want = case.run(stock, device, contexts)
        for vae in (after, before):
            with counting() as calls:
                got = case.run(vae, device, contexts)
            assert error(got, want) < TOLERANCE, case
            assert got.is_contiguous() or not want.is_contiguous(), case
            assert calls["3x3x3"] or name == "monkeypatched_torch", case
        applied += name.endswith("offload") or not torch.equal(got, unedited)
        if applied == 3:
            break
    assert applied


# A stock module whose method was wrapped misses a later monkeypatch of its class. A patched one follows it.
MONKEYPATCHES = {"monkeypatched_class", "monkeypatched_torch"}
WRAPPERS = {name for name in EDITS if name.startswith(("wrapped", "diffusers", "accelerate", "casting"))}
WRAPPERS |= {name for name in EDITS if name.endswith("offload")}


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_random_sequences_of_edits(device, seed):
    case, chance, contexts, history = CASES[seed % len(CASES)], random.Random(seed), [], []
    stock, vae = twins(case.model, device)
    left_out = chance.choice([MONKEYPATCHES, WRAPPERS])
    while len(history) < 5:
        name, edit_seed = chance.choice(sorted(EDITS.keys() - left_out)), chance.randrange(1000)
        try:
            case.apply(name, edit_seed, stock, contexts)
        except Inapplicable:
            continue
        case.apply(name, edit_seed, vae, [])
        history.append(name)
        if chance.random() < 0.25:
            convstep.patch(vae, math=chance.choice(["exact", "fast"]))
        with counting() as calls:
            got = case.run(vae, device, contexts)
        assert error(got, case.run(stock, device, contexts)) < TOLERANCE, (case, history)
        assert calls["3x3x3"] or MONKEYPATCHES & set(history), (case, history)
    convstep.unpatch(vae)
    assert torch.equal(case.run(vae, device, contexts), case.run(stock, device, contexts)), (case, history)


def test_the_guard_falls_back_one_level_at_a_time():
    vae, z = twins("HunyuanVideo15")[1], latents()
    block, fused = vae.decoder.mid_block.resnets[0], count(vae, z)
    layers, blocks = fused["3x3x3"], fused["residual"]
    for watched, channels_last, residuals, paddings in [
        (vae.decoder, layers, blocks, layers),
        (block, 0, blocks, layers),
        (block.conv2, 0, blocks - 1, layers),
        (block.conv2.conv, 0, blocks - 1, layers - 1),
    ]:
        with watched.register_forward_hook(lambda *_: None):
            calls, report = count(vae, z), convstep.patch(vae)
        assert calls["3x3x3"] == layers
        assert calls["norm"] + calls["norm_silu"] == fused["norm"] + fused["norm_silu"]
        assert (calls["residual"], calls["padding"]) == (residuals, paddings)
        assert (calls["channels-last"] == layers) == bool(channels_last) == ("decoder" in report.served)
    assert report.left["decoder.mid_block.resnets.0"] == "a Conv3d in it has a hook"
    assert count(vae, z) == fused


@pytest.mark.parametrize("model", ["Wan", "HunyuanVideo", "LTXVideo", "LTX2Video", "CogVideoX", "Mochi"])
@pytest.mark.parametrize("parts", [[""], ["", "norm1", "conv2"]], ids=["block", "layers"])
def test_hooks_see_the_arguments_and_outputs_of_stock(model, parts):
    seen = []
    for vae in twins(model):
        calls = []
        for module in (vae.decoder, *map(middle(vae.decoder).resnets[0].get_submodule, parts)):
            module.register_forward_hook(lambda _, inputs, y, calls=calls: calls.append((*inputs, y)))
        decode(vae, latents())
        seen.append(tree_leaves(calls))
    for want, got in zip(*seen, strict=True):
        assert got is want is None or (got.stride() == want.stride() and error(got, want) < TOLERANCE)


@pytest.mark.parametrize("model", ["Wan", "HunyuanVideo15"])
def test_every_hooked_convolution_gives_a_contiguous_result(device, model):
    vae, seen = twins(model, device)[1], []
    for module in vae.decoder.modules():
        if type(module).__name__.endswith("CausalConv3d") and convs(module):
            module.register_forward_hook(lambda module, inputs, y: seen.append(y.is_contiguous()))
    decode(vae, latents(device, shape=(2 if model == "Wan" else 1, 4, 2, 2, 3)))
    assert set(seen) == {True}


def test_an_encoder_without_its_last_convolution():
    (stock, vae), x = twins("HunyuanVideo"), clip("HunyuanVideo")
    stock.encoder.conv_out = vae.encoder.conv_out = nn.Identity()
    with counting() as calls:
        assert error(vae.encoder(x), stock.encoder(x)) < TOLERANCE
    assert calls["residual"]


def test_a_changed_layer_warns_once():
    vae = twins()[1]
    for module in vae.decoder.modules():
        if isinstance(module, nn.Conv2d):
            module.padding_mode = "circular"
    with pytest.warns(UserWarning, match="Conv2d has been changed") as caught:
        assert not count(vae, latents())["1x3x3"]
    assert len(caught) == 1


def test_patches_again_beneath_a_later_subclass():
    vae, z = twins()[1], latents()
    fused = count(vae, z), len(convstep.patch(vae).served)
    for conv in convs(vae).values():
        conv.__class__ = type("Sharded", (type(conv),), {})
    convstep.unpatch(vae)
    assert not count(vae, z)
    served = len(convstep.patch(vae).served)
    assert (count(vae, z), served) == fused


def test_unpatch_works_beneath_a_wrapper():
    (stock, vae), z = twins(), latents()
    for each in (stock, vae):
        each.decoder.forward = negated(each.decoder.forward)
    fused = count(vae, z)
    convstep.unpatch(vae)
    assert torch.equal(decode(vae, z), decode(stock, z))
    convstep.patch(vae)
    assert count(vae, z) == fused


@pytest.mark.parametrize("patch_first", [True, False])
def test_a_parametrization_can_be_removed_again(patch_first):
    vae, z = twins()[1] if patch_first else build(), latents()
    parametrize.register_parametrization(vae.decoder.conv_in, "weight", Halved())
    convstep.patch(vae)
    assert count(vae, z)["3x3x3"] == 3 * len(convs(vae.decoder))
    parametrize.remove_parametrizations(vae.decoder.conv_in, "weight", leave_parametrized=False)
    convstep.patch(vae)
    assert torch.equal(decode(vae, z), decode(twins()[1], z))


def saved_and_loaded(vae):
    file = io.BytesIO()
    torch.save(vae, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def rebuilt(module, shallow_copy):
    """As DataParallel replicates: each module shallowly, and then with parameters of its own."""
    replica = shallow_copy(module)
    replica._parameters = {
        k: v if v is None else nn.Parameter(v.clone()) for k, v in module._parameters.items()
    }
    replica._modules = {k: rebuilt(v, shallow_copy) for k, v in module._modules.items()}
    return replica


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda vae: pickle.loads(pickle.dumps(vae)),
    "torch.save": saved_and_loaded,
    "copy": lambda vae: rebuilt(vae, copy.copy),
    "replica": lambda vae: rebuilt(vae, nn.Module._replicate_for_data_parallel),
}


@pytest.mark.parametrize("model", ["Wan", "HunyuanVideo"])
@pytest.mark.parametrize("way", COPIES)
def test_a_copy_is_patched_and_uses_its_own_weights(model, way):
    vae, z = twins(model)[1], latents()
    want, calls, duplicate = decode(vae, z), count(vae, z), COPIES[way](vae)
    for parameter in vae.parameters():
        parameter.zero_()
    convstep.unpatch(vae)
    assert torch.equal(decode(duplicate, z), want)
    assert count(duplicate, z) == calls


def test_follows_new_weights_types_and_devices(device):
    vae, other = twins(dtype=torch.bfloat16)[1], build(device=device)
    other.decoder.conv_in.weight.neg_()
    z = latents(device)
    weights = {name: each.clone() for name, each in other.decoder.named_parameters()}
    got = torch.func.functional_call(vae.decoder, weights, z)
    assert error(got, other.decoder(z)) < TOLERANCE
    vae.load_state_dict(other.state_dict())
    assert error(decode(vae.to(device).half(), z), decode(other, z)) < TOLERANCE


def test_a_deleted_model_is_freed_at_once():
    vae = build()
    gc.disable()
    try:
        convstep.patch(vae)
        decode(vae, latents())
        alive = weakref.WeakSet(vae.modules())
        del vae
        assert not alive
    finally:
        gc.enable()


def test_threads_do_not_see_each_others_decodes():
    plain, hooked = twins("HunyuanVideo15")[1], twins("HunyuanVideo15")[1]
    hook_that_needs_stock_layout(hooked.decoder, Picker(0))
    run = torch.no_grad()(lambda vae: vae.decode(latents()).sample)
    vaes = [plain, hooked, plain] * 3
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(run, vaes), map(run, vaes)))
