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
from vaes import MODELS, TOLERANCE, build, convs, count, counting, decode, latents, twins

pytestmark = [pytest.mark.usefixtures("no_grad"), pytest.mark.filterwarnings("ignore:convstep")]

# Each edit takes a VAE and a way to choose among its modules, which picks alike for both twins. One that
# reaches beyond the model returns a context, within which it holds.
EDITS = {}


def edit(function):
    EDITS[function.__name__] = function
    return function


class Inapplicable(Exception):
    pass


class Picker(random.Random):
    def __call__(self, vae, wanted):
        found = [each for name, each in vae.decoder.named_modules() if wanted(each) and "lora" not in name]
        if not found:
            raise Inapplicable
        return self.choice(found)


def is_called(module):
    return not isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.ParameterDict, Halved))


def is_conv(module):
    return isinstance(module, nn.Conv3d) and module.kernel_size == (3, 3, 3)


def is_block(module):
    return hasattr(module, "conv2")


def is_part(module):
    """Of the kinds that the executor runs without calling them."""
    kind = type(module).__name__
    return is_conv(module) or is_block(module) or kind.endswith(("Conv3d", "RMS_norm", "SiLU", "Dropout"))


def has(name):
    return lambda module: name in vars(module) or name in module._modules


class Halved(nn.Module):
    def forward(self, x):
        return x / 2


@edit
def forward_hook(vae, pick):
    pick(vae, is_part).register_forward_hook(lambda module, inputs, y: -0.7 * y)


@edit
def pre_hook(vae, pick):
    pick(vae, is_part).register_forward_pre_hook(lambda module, inputs: (inputs[0].flip(-1), *inputs[1:]))


@edit
def hook_on_any_module(vae, pick):
    pick(vae, is_called).register_forward_hook(lambda module, inputs, y: y.flip(-1))


@edit
def hook_that_needs_stock_layout(vae, pick):
    conv = vae.decoder.mid_block.resnets[0].conv2  # after the attention, stock's layout depends on the device
    conv.register_forward_hook(lambda module, inputs, y: y.view(-1).roll(1).view(y.shape))


@edit
def hook_that_edits_between_chunks(vae, pick):
    conv = pick(vae, is_conv)

    def add_another(*_):
        conv.register_forward_hook(lambda module, inputs, y: -y)

    pick.choice([vae.decoder, vae.decoder.mid_block]).register_forward_pre_hook(add_another)


@edit
def global_hook(vae, pick):
    return lambda: nn.modules.module.register_module_forward_hook(
        lambda module, inputs, y: -y if isinstance(module, nn.Conv3d) else None
    )


@edit
def global_pre_hook(vae, pick):
    return lambda: nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: -inputs[0] if isinstance(module, nn.SiLU) else None
    )


@edit
def diffusers_hook(vae, pick):
    class Negate(ModelHook):
        def post_forward(self, module, output):
            return -output

    HookRegistry.check_if_exists_or_initialize(pick(vae, is_part)).register_hook(Negate(), str(pick.random()))


@edit
def accelerate_hook(vae, pick):
    class Negate(accelerate.hooks.ModelHook):
        def post_forward(self, module, output):
            return -output

    accelerate.hooks.add_hook_to_module(pick(vae, is_part), Negate(), append=True)


def negated(function):
    return functools.wraps(function)(lambda *arguments, **keywords: -function(*arguments, **keywords))


@edit
def wrapped_forward(vae, pick):
    module = pick(vae, is_part)
    module.forward = negated(module.forward)


@edit
def wrapped_conv_forward(vae, pick):
    conv = pick(vae, is_conv)
    conv._conv_forward = negated(conv._conv_forward)


@edit
def monkeypatched_class(vae, pick):
    mro = type(pick(vae, is_part)).__mro__
    kind = next(each for each in mro if "forward" in vars(each) and "_convstep_stock" not in vars(each))
    return lambda: mock.patch.object(kind, "forward", negated(kind.forward))


@edit
def monkeypatched_torch(vae, pick):
    kind, name = pick.choice([(nn.Conv3d, "forward"), (nn.Conv3d, "_conv_forward"), (nn.SiLU, "forward")])
    return lambda: mock.patch.object(kind, name, negated(getattr(kind, name)))


@edit
def subclassed(vae, pick):
    module = pick(vae, lambda each: is_part(each) and not parametrize.is_parametrized(each))

    class Negated(type(module)):
        def forward(self, *arguments, **keywords):
            return -super().forward(*arguments, **keywords)

    if "forward" in vars(module):
        raise Inapplicable  # its hooks hold the former class's forward
    module.__class__ = Negated


@edit
def circular_frames(vae, pick):
    pick(
        vae, lambda each: isinstance(each, nn.Conv2d) and each.kernel_size == (3, 3)
    ).padding_mode = "circular"


@edit
def pad_mode(vae, pick):
    pick(vae, lambda each: is_conv(getattr(each, "conv", None))).pad_mode = "constant"


@edit
def shifted_padding(vae, pick):
    conv = pick(vae, lambda each: is_conv(each) and has("_padding")(each))
    conv._padding = (2, 0, 1, 1, 2, 0)


@edit
def norm_attribute(vae, pick):
    setattr(pick(vae, has("channel_first")), *pick.choice([("scale", 1.5), ("bias", 0.5)]))


@edit
def upsampling_mode(vae, pick):
    pick(vae, has("scale_factor")).mode = "bilinear"


@edit
def activation(vae, pick):
    pick(vae, has("nonlinearity")).nonlinearity = nn.Tanh()


@edit
def dropout(vae, pick):
    block = vae.decoder.mid_block.resnets[0]  # as above, since the draws follow the layout
    if type(getattr(block, "dropout", None)) is not nn.Dropout:
        raise Inapplicable
    block.dropout.train().p = 0.3


@edit
def replaced_dropout(vae, pick):
    pick(vae, lambda each: is_block(each) and has("dropout")(each)).dropout = nn.Softplus()


@edit
def replaced_norm(vae, pick):
    pick(vae, is_block).norm2 = Halved()


@edit
def replaced_shortcut(vae, pick):
    vae.decoder.mid_block.resnets[1].conv_shortcut = pick.choice([nn.AdaptiveAvgPool3d(1), nn.ReLU(True)])


def has_own_weight(module):
    weight = module._parameters.get("weight") if is_conv(module) else None
    return weight is not None and "forward" not in vars(module)


@edit
def fresh_conv(vae, pick):
    old = pick(vae, has_own_weight)
    kind = next(each for each in type(old).__mro__ if "__init__" in vars(each))
    new = kind(old.in_channels, old.out_channels, 3, padding=int(hasattr(old, "_padding"))).to(old.weight)
    name = next(name for name, each in vae.named_modules() if each is old)
    vae.set_submodule(name, new)


@edit
def weight_in_place(vae, pick):
    pick(vae, has_own_weight).weight.data.mul_(-1)


@edit
def no_bias(vae, pick):
    pick(vae, has_own_weight).bias = None


@edit
def parametrization(vae, pick):
    parametrize.register_parametrization(pick(vae, has_own_weight), "weight", Halved())


@edit
def lora(vae, pick):
    conv = pick(vae, lambda each: has_own_weight(each) and not hasattr(each, "_padding"))
    name = next(name for name, each in vae.decoder.named_modules() if each is conv)
    if hasattr(vae.decoder, "peft_config"):
        raise Inapplicable
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[name], init_lora_weights=False), vae.decoder)


def unhooked_layers(vae, pick):
    block = pick(vae, is_block)
    if any("forward" in vars(each) or parametrize.is_parametrized(each) for each in block.modules()):
        raise Inapplicable
    return block.conv1, next(block.conv1.parameters())


@edit
def sequential_offload(vae, pick):
    conv, weight = unhooked_layers(vae, pick)
    accelerate.cpu_offload(conv, weight.device)


@edit
def leaf_offload(vae, pick):
    conv, weight = unhooked_layers(vae, pick)
    apply_group_offloading(conv, weight.device, offload_type="leaf_level")


@edit
def casting(vae, pick):
    conv, weight = unhooked_layers(vae, pick)
    apply_layerwise_casting(conv, torch.float8_e4m3fn, weight.dtype, skip_modules_pattern=None)


def apply(name, seed, vae, contexts):
    torch.manual_seed(seed)
    context = EDITS[name](vae, Picker(seed))
    contexts += [context] if context else []


def decode_within(contexts, vae, z):
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context())
        return decode(vae, z)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_after_or_before_the_patch(device, name):
    applied, z = 0, latents(device, shape=(1, 4, 2, 2, 3))
    for seed, model in enumerate(["Wan", "HunyuanVideo", "HunyuanVideo15"]):
        (stock, after), before, contexts = twins(model, device), build(model, device), []
        unedited = decode(after, z)
        try:
            apply(name, seed, stock, contexts)
        except Inapplicable:
            continue
        for vae in (after, before):
            apply(name, seed, vae, [])
        convstep.patch(before)
        want = decode_within(contexts, stock, z)
        for vae in (after, before):
            with counting() as calls:
                got = decode_within(contexts, vae, z)
            assert error(got, want) < TOLERANCE, model
            assert got.is_contiguous() or not want.is_contiguous()
            assert calls["3x3x3"] or name == "monkeypatched_torch"
        applied += name.endswith("offload") or not torch.equal(got, unedited)
    assert applied


# A stock module whose method was wrapped misses a later monkeypatch of its class. A patched one follows it.
MONKEYPATCHES = {"monkeypatched_class", "monkeypatched_torch"}
WRAPPERS = {name for name in EDITS if name.startswith(("wrapped", "diffusers", "accelerate", "casting"))}
WRAPPERS |= {name for name in EDITS if name.endswith("offload")}


@pytest.mark.parametrize("seed", range(20))
def test_random_sequences_of_edits(device, seed):
    chance, contexts, history = random.Random(seed), [], []
    stock, vae = twins(list(MODELS)[seed % len(MODELS)], device)
    z = latents(device, shape=(1, 4, 2, 2, 3))
    left_out = chance.choice([MONKEYPATCHES, WRAPPERS])
    while len(history) < 5:
        name, edit_seed = chance.choice(sorted(EDITS.keys() - left_out)), chance.randrange(1000)
        try:
            apply(name, edit_seed, stock, contexts)
        except Inapplicable:
            continue
        apply(name, edit_seed, vae, [])
        history.append(name)
        if chance.random() < 0.25:
            convstep.patch(vae, math=chance.choice(["exact", "fast"]))
        with counting() as calls:
            got = decode_within(contexts, vae, z)
        assert error(got, decode_within(contexts, stock, z)) < TOLERANCE, history
        assert calls["3x3x3"] or MONKEYPATCHES & set(history), history
    convstep.unpatch(vae)
    assert torch.equal(decode_within(contexts, vae, z), decode_within(contexts, stock, z)), history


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


def test_hooks_see_the_arguments_and_outputs_of_stock():
    seen = []
    for vae in twins():
        block, calls = vae.decoder.mid_block.resnets[0], []
        for module in (block, block.norm1, block.conv2):
            module.register_forward_hook(lambda _, inputs, y, calls=calls: calls.append((*inputs, y)))
        decode(vae, latents())
        seen.append([each for call in calls for each in call])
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
    hook_that_needs_stock_layout(hooked, Picker(0))
    run = torch.no_grad()(lambda vae: vae.decode(latents()).sample)
    vaes = [plain, hooked, plain] * 3
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, pool.map(run, vaes), map(run, vaes)))
