"""Fast math on wide layers, which on CUDA is the staged kernel."""

import os
import subprocess
import sys

import convstep
import pytest
import torch
from convstep import causal_conv3d_cache_step as step
from oracles import conv3d, conv3d_data

FIRST_STEP_IS_A_CAPTURE = """
import convstep, torch
x, cache, weight = (
    torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    for shape in ((1, 1024, 2, 88, 160), (1, 1024, 2, 88, 160), (1024, 1024, 3, 3, 3))
)
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = convstep.causal_conv3d_cache_step(x, cache, weight, math="fast")
for factor in (-1, 1e10, 1e-20):  # a replay must find each range anew
    x.mul_(factor)
    graph.replay()
    eager = convstep.causal_conv3d_cache_step(x, cache, weight, math="fast")
    assert all(map(torch.equal, captured, eager))
"""


def wide_data(cin, cout, frames, height, width, layout=torch.contiguous_format):
    shapes = (1, cin, frames, height, width), (1, cin, 2, height, width), (cout, cin, 3, 3, 3)
    x, cache, weight = (
        torch.empty(shape, device="cuda", dtype=torch.bfloat16, memory_format=layout).normal_()
        for shape in shapes
    )
    return x, cache, weight.mul_((27 * cin) ** -0.5), torch.randn(cout, device="cuda") / 10


def workspace_and_result(*data):
    torch.cuda.reset_peak_memory_stats()
    result = step(*data, math="fast")
    memory = torch.cuda.memory_stats()
    return memory["requested_bytes.all.peak"] - memory["requested_bytes.all.current"], result


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last_3d], ids=["ncdhw", "last"])
@pytest.mark.parametrize(
    "layer", [(1024, 512, 4, 122, 318), (1024, 8192, 2, 60, 106)], ids=["tiles", "channels"]
)
def test_a_layer_too_large_for_1_gb_runs_in_bands(cuda, layer, layout):
    data = wide_data(*layer, layout)
    workspace, (y, cache) = workspace_and_result(*data)
    want, want_cache = conv3d(*data)
    assert 4e8 < workspace <= 1e9
    assert (y - want).norm() < 3e-3 * want.norm()
    assert (y - want).abs().max() < 0.06
    assert torch.equal(cache, want_cache)


def test_transformed_filters_save_the_step_their_workspace_and_change_no_bit(cuda):
    x, cache, weight, bias = wide_data(1024, 1024, 2, 88, 160)
    plain, want = workspace_and_result(x, cache, weight, bias)
    for transform in (False, True):
        packed = convstep.pack_weight(weight, math="fast", transform=transform)
        workspace, got = workspace_and_result(x, cache, packed, bias)
        assert plain - workspace == pytest.approx(4 * weight.nbytes * transform, rel=1e-3)
        assert all(map(torch.equal, got, want))
        assert torch.equal(step(x, cache, packed, bias)[0], step(x, cache, weight, bias)[0])


@pytest.mark.parametrize("math", ["exact", "fast"])
def test_a_packed_weight_grows_only_where_a_step_can_use_the_filters(device, math):
    weight = conv3d_data(device, (1, 64, 64, 1, 1, 1))[2]
    usual, asked = (
        len(convstep.pack_weight(weight, math=math, transform=each)._buffer) for each in (False, True)
    )
    assert asked - usual == pytest.approx(4 * weight.nbytes * (math == "fast" and device == "cuda"), rel=1e-3)


def test_the_first_step_of_a_process_may_be_a_capture(cuda):
    command = [sys.executable, "-c", FIRST_STEP_IS_A_CAPTURE]
    done = subprocess.run(command, env=os.environ | {"CONVSTEP_VERBOSE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "staged accepts" in done.stderr
