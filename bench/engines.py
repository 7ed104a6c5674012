"""Holds convstep's conv1d against vLLM's and SGLang's Triton kernels: outputs, pools and speed.

Without a GPU, TRITON_INTERPRET=1 runs those kernels on the CPU, on small fp32 tensors and untimed.
Exits with 1 if any result differs.
"""

import argparse
import itertools
import random
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import convstep
import engine_peers
import torch
from timing import relative_error, seconds
from torch import Tensor

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE, CHANNELS = ("cuda", torch.bfloat16, 8192) if ON_GPU else ("cpu", torch.float32, 40)
GATE = 1e-2 if ON_GPU else 1e-5  # the engines round each product to bf16
DRAFTS = 4
"""The tokens of a row in a speculative step."""
PADDING_SLOT = {"vllm": 0, "sglang": -1}


class Case(NamedTuple):
    name: str
    function: str
    arguments: dict[str, Any]
    real: Any
    """Indexes the part of y that belongs to no padding row."""


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def integers(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def layer(taps: int) -> dict[str, Any]:
    return {"weight": normal(CHANNELS, taps) / 2, "bias": normal(CHANNELS) / 10, "activation": "silu"}


def pool_and_slots(engine: str, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Shuffled slots of a token-major pool. In a batch of more than 16, the third row is padding."""
    slots = random.sample(range(1, rows + 1), rows)
    if rows > 16:
        slots[2] = PADDING_SLOT[engine]
    return normal(rows + 2, columns, CHANNELS).transpose(1, 2), integers(slots)


def prompts(engine: str, taps: int, name: str, lengths: list[int], is_token_major: bool = True) -> Case:
    x = normal(sum(lengths), CHANNELS).t()
    pool, slots = pool_and_slots(engine, len(lengths), taps - 1)
    arguments = layer(taps) | {
        "x": x if is_token_major else x.contiguous(),
        "conv_states": pool,
        "query_start_loc": integers([0, *itertools.accumulate(lengths)]),
        "cache_indices": slots,
        "has_initial_state": torch.arange(len(lengths), device=DEVICE) % 3 != 1,
    }
    if engine == "vllm":
        arguments["metadata"] = engine_peers.vllm_metadata(lengths, DEVICE)
    else:
        arguments["seq_lens_cpu"] = lengths
    real = (slots != PADDING_SLOT[engine]).repeat_interleave(integers(lengths))
    return Case(name, "causal_conv1d_fn", arguments, (slice(None), real))


def step(engine: str, taps: int, name: str, rows: int, drafts: int = 0) -> Case:
    pool, slots = pool_and_slots(engine, rows, taps - 2 + max(drafts, 1))
    x = normal(rows, drafts, CHANNELS).transpose(1, 2) if drafts else normal(rows, CHANNELS)
    arguments = layer(taps) | {"x": x, "conv_state": pool, "conv_state_indices": slots}
    if drafts:
        accepted = integers([random.randint(1, drafts) for _ in range(rows)])
        arguments["num_accepted_tokens" if engine == "vllm" else "num_accept_tokens"] = accepted
    return Case(name, "causal_conv1d_update", arguments, slots != PADDING_SLOT[engine])


def cases(engine: str, taps: int) -> Iterator[Case]:
    long, short, count, rows = (8192, 1024, 200, 2048) if ON_GPU else (70, 9, 20, 20)
    ragged = [0, 1, 5, 2, *(random.randint(1, 160 if ON_GPU else 20) for _ in range(count - 4))]
    yield prompts(engine, taps, f"1 x {long}", [long])
    yield prompts(engine, taps, f"16 x {short}", [short] * 16)
    yield prompts(engine, taps, f"{count} packed", ragged)
    yield prompts(engine, taps, f"1 x {long}, time-contiguous", [long], is_token_major=False)
    yield step(engine, taps, f"decode of {rows}", rows)
    yield step(engine, taps, f"speculative, {rows} x {DRAFTS}", rows, DRAFTS)
    if engine == "vllm":
        case = step(engine, taps, f"variable length, {rows} rows", rows, DRAFTS)
        lengths = [random.randint(0, DRAFTS) for _ in range(rows)]
        offsets = integers([0, *itertools.accumulate(lengths)])
        case.arguments.update(x=normal(sum(lengths), CHANNELS), query_start_loc=offsets, max_query_len=DRAFTS)
        yield case._replace(real=slice(None))  # both leave a padding row's tokens in x
    else:
        case = prompts(engine, taps, f"{count} packed, block table, planes", ragged)
        table = engine_peers.blocks(ragged, engine_peers.load(engine).CAUSAL_CONV1D_FWD_BLOCK_M, DEVICE)
        case.arguments.update(seq_lens_cpu=None, block_table=table, output_split_size=CHANNELS // 2)
        yield case


def compare(engine: str, case: Case) -> bool:
    functions = [
        getattr(each, case.function) for each in (getattr(convstep, engine), engine_peers.load(engine))
    ]
    pool = "conv_states" if "conv_states" in case.arguments else "conv_state"
    calls = [
        partial(each, **case.arguments | {name: case.arguments[name].clone() for name in ("x", pool)})
        for each in functions
    ]
    ours, theirs = (call() for call in calls)
    error = relative_error(ours[case.real], theirs[case.real].float())
    same_layout = (ours.shape, ours.stride()) == (theirs.shape, theirs.stride())
    same_pool = torch.equal(*(call.keywords[pool] for call in calls))
    agrees = error <= GATE and same_layout and same_pool
    line = f"{engine:7}{case.name:36} y {error:.1e}{'' if same_layout else ', OTHER LAYOUT'}"
    line += f", pool {'same' if same_pool else 'DIFFERS'}: {'ok' if agrees else 'MISS'}"
    if ON_GPU:
        micros = [seconds(call, DEVICE) * 1e6 for call in (*calls, partial(ours.copy_, theirs))]
        line += "   convstep {:6.1f} us, engine {:6.1f} us, a copy of y {:6.1f} us".format(*micros)
    print(line, flush=True)
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=list(PADDING_SLOT), help="default: both")
    parser.add_argument("--taps", type=int, default=4, help="vLLM takes 2 to 7, and SGLang 2 to 4")
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    engines = [options.engine] if options.engine else PADDING_SLOT
    verdicts = [compare(engine, case) for engine in engines for case in cases(engine, options.taps)]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
