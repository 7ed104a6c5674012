"""The oracles here restate each convention with slices, apart from the library's own row logic."""

import itertools
import re
from pathlib import Path

import convstep
import oracles
import pytest
import torch
from convstep import vllm
from oracles import assert_close, conv1d_data, indices, normal

D = 136
TYPES = [torch.bfloat16, torch.float16, torch.float32]


def pool_of(slots, columns, device, planar, dtype=torch.bfloat16):
    pool = normal(slots, columns, D, device=device, dtype=dtype).transpose(1, 2)
    return pool if planar else pool.contiguous()


@pytest.mark.parametrize("shape", [(64, 256), (129, 512), (257, 128), (32, 1024), (0, 8)])
def test_decode_step(device, shape):
    x, state, weight, bias = data = conv1d_data(device, *shape)
    y, state_out = convstep.causal_conv1d_decode_step(*data)
    window = torch.cat([state, x[..., None]], -1)
    assert y.shape == shape
    if len(x):
        assert_close(y, oracles.conv1d(window, weight, bias)[..., 0])
    assert torch.equal(state_out, window[..., 1:])


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize("ring", [False, True])
def test_update(device, planar, ring):
    slots, positions = [4, -1, 0, 2, 6], [0, 3, 7, 12, 1]
    for taps, spare, tokens, x_type, pool_type in itertools.product([2, 3, 4], [0, 2], [1, 6], TYPES, TYPES):
        columns = taps - 1 + spare
        x = normal(5, tokens, D + 3, device=device, dtype=x_type)[..., 1:-2].transpose(1, 2)
        pool, weight = (
            pool_of(6, columns, device, planar, pool_type),
            normal(D, taps, device=device, dtype=torch.float32),
        )
        want_pool, want = pool.clone(), torch.zeros(x.shape, device=device)
        for row in (0, 2, 3):
            state, new, at = want_pool[slots[row]], x[row].to(pool_type), positions[row]
            history = (
                state[:, [(at - taps + 1 + i) % columns for i in range(taps - 1)]]
                if ring
                else state[:, spare:]
            )
            want[row] = oracles.conv1d(torch.cat([history, new], 1), weight, None)
            for t in range(tokens if ring else 0):
                state[:, (at + t) % columns] = new[:, t]
            if not ring:
                state[:] = torch.cat([state, new], 1)[:, -columns:]
        y = convstep.causal_conv1d_update(
            x,
            pool,
            weight,
            None,
            "Swish",
            indices(positions, device) if ring else None,
            indices(slots, device),
        )
        assert y.dtype == x_type
        assert_close(y, want)
        assert not y[[1, 4]].any()
        assert torch.equal(pool, want_pool)


@pytest.mark.parametrize("planar", [False, True])
def test_speculation_over_steps_of_varying_length(device, planar):
    """Whatever is accepted, each output must be that of the plain sequence of accepted tokens."""
    _, _, weight, bias = conv1d_data(device, 1, D)
    pool, slots = pool_of(5, 6, device, planar), [3, 1, 4]
    sequences, accepted = [pool[slot, :, :3].clone() for slot in slots], [1, 1, 1]
    for _ in range(12):
        lengths = torch.randint(1, 5, (3,)).tolist()
        drafts = [normal(length, D, device=device) for length in lengths]
        x, starts = torch.cat(drafts), indices([0, *itertools.accumulate(lengths)], device)
        y = vllm.causal_conv1d_update(
            x, pool, weight, bias, True, indices(slots, device), indices(accepted, device), starts, 4
        )
        assert y is x
        for row, got in enumerate(y.split(lengths)):
            window = torch.cat([sequences[row][:, -3:], drafts[row].T], 1)
            assert_close(got.T, oracles.conv1d(window, weight, bias))
            accepted[row] = int(torch.randint(1, lengths[row] + 1, ()))
            sequences[row] = window[:, : 3 + accepted[row]]


def test_null_and_out_of_range_rows_are_left_alone(device):
    x, _, weight, bias = conv1d_data(device, 6, D)
    guarded = pool_of(6, 5, device, True)
    before = x.clone(), guarded.clone()
    slots, accepted = indices([0, -1, 4, 1, 2, 3], device), indices([1, 1, 1, 0, 4, -(2**31)], device)
    vllm.causal_conv1d_update(x, guarded[1:-1], weight, bias, "silu", slots, accepted)
    assert torch.equal(x, before[0])
    assert torch.equal(guarded, before[1])


@pytest.mark.parametrize("pool_type", [torch.bfloat16, torch.float32])
def test_prefix_caching_reads_one_slot_and_writes_another(device, pool_type):
    x, _, weight, bias = conv1d_data(device, 2, D)
    pool = pool_of(6, 4, device, False, pool_type)
    want, window = pool.clone(), torch.cat([pool[[1, 5], :, :3], x[..., None].to(pool_type)], -1)
    want[[2, 5], :, :3] = window[..., 1:]
    y = vllm.causal_conv1d_update(
        x,
        pool,
        weight,
        bias,
        False,
        indices([[1, 2], [4, 5]], device),
        initial_state_idx=indices([0, 1], device),
        block_idx_last_scheduled_token=indices([1, 1], device),
    )
    assert (y is x) == (pool_type == x.dtype)
    assert_close(y, oracles.conv1d(window, weight, bias, silu=False)[..., 0])
    assert torch.equal(pool, want)


def test_vllm_writes_to_out(device):
    x, state, weight, bias = conv1d_data(device)
    want, kept, out = (
        convstep.causal_conv1d_decode_step(x, state, weight, bias)[0],
        x.clone(),
        torch.empty_like(x),
    )
    assert vllm.causal_conv1d_update(x, state, weight, bias, True, null_block_id=None, out=out) is out
    assert torch.equal(out, want)
    assert torch.equal(x, kept)


def test_without_indices_no_row_is_null(device):
    x, state, weight, bias = conv1d_data(device)
    want = convstep.causal_conv1d_decode_step(x, state, weight, bias)[0]
    assert torch.equal(vllm.causal_conv1d_update(x, state, weight, bias, True), want)


@pytest.mark.parametrize("update", [convstep.causal_conv1d_update, vllm.causal_conv1d_update])
def test_a_refused_call_changes_nothing(device, update):
    x, pool, weight, _ = conv1d_data(device)
    before, slots = (x.clone(), pool.clone()), indices([1, 2, 3, 4, 0], device)
    for changes, kind, message in [
        ({"activation": "gelu"}, ValueError, "activation is 'gelu'"),
        ({"conv_state": pool[..., :2]}, ValueError, "conv_state has 2 columns"),
        ({"conv_state_indices": slots[:4]}, ValueError, "conv_state_indices has shape"),
        ({"conv_state_indices": slots.short()}, TypeError, "conv_state_indices is torch.int16"),
    ]:
        with pytest.raises(kind, match=message):
            update(**{"x": x, "conv_state": pool, "weight": weight} | changes)
    assert torch.equal(x, before[0])
    assert torch.equal(pool, before[1])


def test_the_drop_in_runs_with_gradients_enabled():
    weight = torch.nn.Parameter(torch.ones(1, 2))
    assert convstep.causal_conv1d_update(torch.ones(1, 1), torch.ones(1, 1, 1), weight).tolist() == [[2]]


def test_vllm_overwrites_a_part_of_a_projection_that_needs_gradients(device):
    tokens, state, weight, bias = conv1d_data(device)
    want = convstep.causal_conv1d_decode_step(tokens, state, weight, bias)[0]
    x, gate = torch.cat([tokens.requires_grad_(), tokens], 1).chunk(2, 1)
    y = vllm.causal_conv1d_update(x, state, weight, bias, True)
    assert torch.equal(y * gate, want * tokens)
    assert torch.equal(x, want)
    for result in (x, y):
        with pytest.raises(RuntimeError, match="no backward pass"):
            result.sum().backward(retain_graph=True)


@pytest.mark.parametrize("ragged", [False, True])
def test_vllm_takes_index_tensors_that_are_longer_than_the_batch(device, ragged):
    x, _, weight, bias = conv1d_data(device, 3, D)
    pool, results = pool_of(6, 4, device, True), []
    for spare in ([], [1, 1]):
        states, rows = pool.clone(), 2 if ragged else 3
        y = vllm.causal_conv1d_update(
            x.clone(),
            states,
            weight,
            bias,
            conv_state_indices=indices(
                [[4], [2]] if ragged else [[4], [2], [5], *([slot] for slot in spare)], device
            ),
            num_accepted_tokens=indices([2, 1, 1][:rows] + spare, device),
            query_start_loc=indices([0, 2, 3, *spare], device) if ragged else None,
            initial_state_idx=indices([0] * rows + spare, device),
            block_idx_last_scheduled_token=indices([0] * rows + spare, device),
        )
        results.append((y, states))
    assert not torch.equal(results[0][0][-1], x[-1])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_vllm_refuses_an_out_that_overlaps_x_askew_and_a_null_block_that_is_no_number(device):
    _, state, weight, _ = conv1d_data(device, 4, 64)
    wide = normal(5, 160, device=device)
    with pytest.raises(ValueError, match="out overlaps x"):
        vllm.causal_conv1d_update(wide[:4, 8:72], state, weight, out=wide[1:5, :64])
    vllm.causal_conv1d_update(wide[:4, 64:128], state, weight, out=wide[1:5, :64])
    with pytest.raises(TypeError, match="null_block_id is '0'"):
        vllm.causal_conv1d_update(wide[:4, :64], state, weight, null_block_id="0")


def test_the_recipe_for_wrappers_that_return_x():
    page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
    recipe = next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "x.copy_" in code)
    x, state, weight, bias = conv1d_data("cpu")
    want = convstep.causal_conv1d_decode_step(x, state, weight, bias)
    names = {"x": x, "conv_state": state, "weight": weight, "bias": bias, "activation": "silu"}
    exec(recipe, names | {"convstep": convstep, "cache_seqlens": None, "conv_state_indices": None})
    torch.testing.assert_close((x, state), want, rtol=0, atol=0)


def test_a_replayed_graph_sees_indices_and_weights_written_just_before(cuda):
    x, pool, weight, bias = conv1d_data(cuda, 16, 8192)
    slots, order, want_pool = indices([0] * 16, cuda), torch.arange(16, device=cuda), pool.clone()

    def layers(states):
        y = x
        for _ in range(8):
            slots.copy_(order)
            weight.neg_()
            y = convstep.causal_conv1d_update(y, states, weight, bias, None, None, slots)
            y = convstep.causal_conv1d_update(y, states, weight, bias, "silu", None, slots)
            if states is want_pool:
                torch.cuda.synchronize()
        return y

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layers(pool)
    for _ in range(10):
        order.copy_(torch.randperm(16))
        graph.replay()
        assert torch.equal(y, layers(want_pool))
        assert torch.equal(pool, want_pool)
