"""Tensors whose memory does not hold their values as it stands, and callers that only record a call."""

import convstep
import pytest
import torch
from oracles import conv1d_data, conv3d_data
from test_torch import assert_same, copies, each_operation
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

NAMES = r"\b(x|cache|state|conv_state|weight|bias|gamma|conv_state_indices)\b"
WRITTEN = {convstep.causal_conv1d_update: [1], convstep.vllm.causal_conv1d_update: [0, 1]}


def each_tensor_changed(arguments, change):
    for place, each in enumerate(arguments):
        if isinstance(each, torch.Tensor):
            changed = copies(arguments)
            changed[place] = change(changed[place])
            yield changed


class Doubled(torch.Tensor):
    """Stores half of each value, as a quantised weight stores something else than its values."""

    @staticmethod
    def __new__(cls, values):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=values.device
        )
        wrapper.halves = values / 2
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        return function(*tree_map_only(cls, lambda each: each.halves * 2, arguments), **keywords or {})


@each_operation
@pytest.mark.parametrize("bytes_left", [0, 16])
def test_a_freed_or_shrunk_storage_is_refused(device, op, data, bytes_left):
    def shrink(tensor):
        flat = torch.cat([tensor.new_zeros(6), tensor.flatten()])
        view = flat[6:].view(tensor.shape)
        flat.untyped_storage().resize_(bytes_left)
        return view

    for arguments in each_tensor_changed(data(device, 3), shrink):
        for call in (op, lambda *arguments: convstep.cross_check(op, *arguments)):
            with pytest.raises(ValueError, match=NAMES + r" needs \d+ bytes of storage"):
                call(*arguments)


def test_a_freed_x_is_refused_before_vllm_copies_it(device):
    x, pool, weight, _ = conv1d_data(device)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"^x needs \d+ bytes of storage"):
        convstep.vllm.causal_conv1d_update(x, pool.float(), weight)


@each_operation
def test_a_negated_view_gives_its_values_but_is_not_written(device, op, data):
    plain = data(device, 3)
    want_arguments = copies(plain)
    want = op(*want_arguments)
    for arguments in each_tensor_changed(plain, lambda tensor: torch._neg_view(-tensor)):
        if any(arguments[place].is_neg() for place in WRITTEN.get(op, [])):
            with pytest.raises(ValueError, match=NAMES + " is a lazily negated view"):
                op(*arguments)
        else:
            assert_same((op(*arguments), arguments), (want, want_arguments))


@each_operation
def test_a_subclass_gives_its_values(device, op, data):
    plain = data(device, 3)
    wrapped, place = copies(plain), 1 if op is convstep.norm_silu else 2
    wrapped[place] = Doubled(plain[place])
    assert_same(op(*wrapped), op(*plain))


def test_other_tensors_without_their_values_name_the_cause():
    x, state, weight, bias = conv1d_data("cpu")
    for unusual in (torch._efficientzerotensor(72, dtype=bias.dtype), bias.to_sparse(), bias.to_mkldnn()):
        with pytest.raises(ValueError, match=r"^bias.* (never held its values|no dense tensor)"):
            convstep.causal_conv1d_decode_step(x, state, weight, unusual)


def test_packing_takes_the_values(device):
    x, cache, weight, _ = conv3d_data(device)
    step = convstep.causal_conv3d_cache_step
    assert_same(step(x, cache, convstep.pack_weight(torch._neg_view(-weight))), step(x, cache, weight))
    with pytest.raises(TypeError, match="weight is a Doubled"):
        convstep.pack_weight(Doubled(weight))
    with pytest.raises(RuntimeError, match="cannot be traced"):
        make_fx(lambda weight: step(x, cache, convstep.pack_weight(weight)))(weight)


@each_operation
def test_fake_and_meta_tensors_are_refused_as_real_ones_are(op, data):
    for spoil in (
        lambda tensor: tensor.double(),
        lambda tensor: tensor[None, None],
        lambda tensor: tensor[:1],
    ):
        for arguments in each_tensor_changed(data("cpu", 3), spoil):
            mode = FakeTensorMode()
            fake = tree_map_only(torch.Tensor, mode.from_tensor, arguments)
            meta = tree_map_only(torch.Tensor, lambda each: each.to("meta"), arguments)
            outcomes = []
            for version in (arguments, fake, meta):
                try:
                    outcomes.append(tree_map_only(torch.Tensor, lambda each: each.shape, op(*version)))
                except (TypeError, ValueError) as error:
                    outcomes.append(repr(error))
            assert outcomes == outcomes[:1] * 3


@each_operation
def test_a_meta_weight_is_refused_when_compiled(device, op, data):
    torch.compiler.reset()
    arguments, place = list(data(device, 3)), 1 if op is convstep.norm_silu else 2
    arguments[place] = arguments[place].to("meta")
    with pytest.raises((RuntimeError, ValueError), match=r"(weight|gamma).* on meta"):
        torch.compile(op, backend="aot_eager")(*arguments)


TRACERS = {
    "jit": lambda function, tensors: torch.jit.trace(function, tuple(tensors), check_trace=False),
    "make_fx": lambda function, tensors: make_fx(function)(*tensors),
    "pre_dispatch": lambda function, tensors: make_fx(function, pre_dispatch=True)(*tensors),
}


@each_operation
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
@pytest.mark.filterwarnings("ignore:Converting a tensor", "ignore:.*torch.jit.trace")
def test_a_tracer_records_the_operation(op, data, trace):
    if trace is TRACERS["jit"] and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")
    example = data("cpu", 3)
    places = [place for place, each in enumerate(example) if isinstance(each, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        return op(*(given.get(place, each) for place, each in enumerate(example)))

    traced = trace(function, [example[place] for place in places])
    ours = [each for each in data("cpu", 3) if isinstance(each, torch.Tensor)]
    theirs = copies(ours)
    assert_same((traced(*ours), ours), (function(*theirs), theirs))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func_transforms_give_the_values():
    x, state, weight, bias = conv1d_data("cpu")
    weights = torch.stack([weight, -weight])
    got = torch.vmap(lambda each: convstep.causal_conv1d_decode_step(x, state, each, bias)[0])(weights)
    assert_same(list(got), [convstep.causal_conv1d_decode_step(x, state, each, bias)[0] for each in weights])
    step = torch.func.functionalize(convstep.causal_conv1d_decode_step)
    assert_same(step(x, state, weight, bias), convstep.causal_conv1d_decode_step(x, state, weight, bias))
