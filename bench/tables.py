"""Writes the tables of docs/performance.md from the results that the benchmarks beside it saved."""

import argparse
import itertools
import json
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"
PAGE = DOCS / "performance.md"
# A table stands between these two comments, the first of which names it.
PLACE = re.compile(r"(<!-- table: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)

Row = dict[str, Any]
Column = Callable[[Row], str]
Table = Iterator[Sequence[str]]
"""Its first line is the heading."""

CONV3D_SHAPE = "B,Cin,Cout,Tc,H,W"
CPUS = {"xeon": "12 Xeon cores", "zen1": "2 Zen 1 cores"}
PATCHINGS = {"stock": "stock", "exact": "patched", "fast": "with fast math"}
MODELS = {
    "wan21": "Wan 2.1, 81 x 720 x 1280",
    "comfyui-wan21": "Wan 2.1 in ComfyUI, 81 x 480 x 832",
    "wan22": "Wan 2.2, 33 x 704 x 1280",
    "qwen-image": "Qwen-Image, 1328 x 1328",
    "hunyuan10": "HunyuanVideo 1.0, 17 x 256 x 256",
    "hunyuan15": "HunyuanVideo 1.5, 17 x 480 x 848",
    "ltx": "LTX, 121 x 704 x 1280",
    "ltx2": "LTX-2, 121 x 704 x 1280",
    "mochi": "Mochi, 19 x 480 x 848",
    "cogvideox": "CogVideoX, 49 x 480 x 720",
}


def rows_of(results: str, section: str) -> list[Row]:
    rows: list[Row] = json.loads((DOCS / "results" / f"{results}.json").read_text())["sections"][section][
        "rows"
    ]
    return rows


def mean_of(rows: list[Row]) -> Row:
    keys = set.intersection(*(set(row) for row in rows)) - {"shape"}
    return {"shape": "geometric mean"} | {
        key: statistics.geometric_mean(row[key] for row in rows) for key in keys
    }


def shape(row: Row) -> str:
    return ",".join(map(str, row["shape"])) if isinstance(row["shape"], list) else str(row["shape"])


def figure(key: str, digits: int = 0) -> Column:
    return lambda row: f"{row[key]:.{digits}f}" if key in row else ""


def ratio(key: str, peer: str) -> Column:
    """In bold where the peer is quicker."""

    def text(row: Row) -> str:
        value = f"{row[key] / row[peer]:.2f}" if key in row and peer in row else ""
        return f"**{value}**" if value.startswith("0") else value

    return text


def by_row(rows: list[Row], columns: dict[str, Column]) -> Table:
    yield list(columns)
    yield from ([column(row) for column in columns.values()] for row in rows)


def by_column(rows: list[Row], columns: dict[str, Column]) -> Table:
    yield from zip(*by_row(rows, columns), strict=True)


def beside_bare(peer: str, digits: int = 0, fast: bool = True) -> dict[str, Column]:
    columns = {CONV3D_SHAPE: shape, "convstep": figure("convstep", digits)}
    if fast:
        columns["fast math"] = figure("fast", digits)
    return columns | {f"bare {peer}": figure("bare", digits), "ratio": ratio("convstep", "bare")}


def benchmark() -> Table:
    rows = rows_of("h100", "conv3d benchmark")
    others = {
        "fast ratio": ratio("fast", "bare"),
        "PyTorch's step": figure("torch"),
        "its channels-last step": figure("torch_last"),
    }
    return by_row([*rows, mean_of(rows)], beside_bare("cuDNN") | others)


def options() -> Table:
    names = {
        "packed": "packed weights",
        "residual": "a residual",
        "replicate": "replicate padding",
        "fp16": "fp16",
    }
    mean = mean_of(rows_of("h100", "conv3d benchmark"))
    return by_row(
        [mean], {"no option": figure("convstep")} | {name: figure(key) for key, name in names.items()}
    )


def wide() -> Table:
    return by_row(
        rows_of("h100", "conv3d wide"),
        {
            CONV3D_SHAPE: shape,
            "exact math": figure("convstep"),
            "fast math": figure("fast"),
            "filters transformed beforehand": figure("transformed"),
            "SGLang": figure("sglang"),
            "ratio": ratio("transformed", "sglang"),
        },
    )


def fp32() -> Table:
    names = {
        "convstep": "NCDHW",
        "torch": "PyTorch's step",
        "last": "channels-last",
        "torch_last": "PyTorch's",
        "fp16_x": "channels-last with an fp16 `x`",
    }
    columns = {name: figure(key) for key, name in names.items()}
    return by_row(rows_of("h100", "conv3d fp32"), {CONV3D_SHAPE: shape} | columns)


def cost(key: str) -> Column:
    return lambda row: f"{row[key]:.{3 if row[key] < 0.2 else 2}f} s, {row[key + '_GB']:.1f} GB"


def error(key: str) -> Column:
    return lambda row: f"{row[key + '_error']:.2e}".replace("e-0", "e-")


WHOLE_CALLS = {
    "model, frames x height x width": lambda row: MODELS[row["model"]],
    "stock": cost("stock"),
    "patched": cost("exact"),
    "ratio": ratio("stock", "exact"),
}


def decodes() -> Table:
    rows = rows_of("h100_decodes", "decodes, resident") + rows_of("h100_comfyui", "decodes, resident")
    return by_row(rows, WHOLE_CALLS | {"with fast math": cost("fast")})


def milliseconds(key: str) -> Column:
    return lambda row: f"{row[key] * 1e3:.0f} ms, {row[key + '_GB']:.1f} GB"


def model_name(row: Row) -> str:
    return MODELS[row["model"]].partition(",")[0]


def streams() -> Table:
    return by_row(
        rows_of("h100_streams", "streams, resident"),
        {"12 frames of 480 x 832": model_name}
        | {name: milliseconds(key) for key, name in PATCHINGS.items()}
        | {"that call alone": lambda row: f"{row['fast_alone'] * 1e3:.0f} ms"},
    )


def bands() -> Table:
    return by_row(
        rows_of("h100_streams", "bands, resident"),
        {
            "model, frames x height x width": lambda row: MODELS[row["model"]],
            "ranks": figure("ranks"),
            "a rank, with fast math": milliseconds("fast"),
            "halos sent, GB": figure("halos_GB", 2),
            "frames received, GB": figure("gathered_GB", 2),
        },
    )


def decode_errors() -> Table:
    return by_row(
        rows_of("h100_decodes", "decodes, resident"),
        {"model": model_name} | {name: error(key) for key, name in PATCHINGS.items()},
    )


def fp32_model() -> Table:
    rows = [
        rows_of("h100_decodes", f"fp32-{task}s, resident")[0] | {"shape": task}
        for task in ("decode", "encode")
    ]
    _, *columns = WHOLE_CALLS.items()
    errors = {"stock's error": error("stock"), "patched error": error("exact")}
    return by_row(rows, {MODELS["wan21"]: shape, **dict(columns), **errors})


def prompts(results: str) -> Table:
    return by_row(
        rows_of(results, "conv1d prompts"),
        {
            "sequences x tokens": shape,
            "token-major": figure("token_major", 2),
            "time-contiguous": figure("time_contiguous", 2),
        },
    )


def conv1d() -> Table:
    names = {
        "convstep": "convstep",
        "in_place": "in place",
        "copy": "device copy",
    }
    return by_row(
        rows_of("h100", "conv1d benchmark"),
        {"B,D": shape} | {name: figure(key) for key, name in names.items()},
    )


def serving_variants() -> Table:
    rows = rows_of("h100", "serving variants")
    return by_row(
        rows, {"pool": shape} | {key.replace("_", " "): figure(key, 2) for key in rows[0] if key != "shape"}
    )


def kernel_name(results: str) -> str:
    """Of "xeon_amx" and the like."""
    machine, kernel = results.split("_")
    return f"`{kernel}`, {CPUS[machine]}"


def cpu_kernels() -> Table:
    rows = [
        mean_of(rows_of(results, "conv3d quick")) | {"shape": kernel_name(results)}
        for results in ("xeon_amx", "xeon_avx512bf16", "xeon_avx512", "xeon_avx2", "zen1_avx2")
    ]
    _, *columns = beside_bare("oneDNN", 2).items()
    return by_row(rows, {"kernel": shape, **dict(columns), "fast ratio": ratio("fast", "bare")})


def cpu_decodes() -> Table:
    tasks = {"fp32": "fp32-decodes, resident", "bf16": "decodes, resident"}
    runs = [("xeon_amx", "bf16"), *itertools.product(("xeon_avx512", "zen1_avx2"), tasks)]
    rows = [
        rows_of(f"{results}_decodes", tasks[dtype])[0] | {"shape": kernel_name(results), "type": dtype}
        for results, dtype in runs
    ]
    columns = {name: figure(key, 2) for key, name in PATCHINGS.items()}
    return by_row(rows, {"kernel": shape, "type": lambda row: row["type"]} | columns)


def scaling() -> Table:
    conv1d_rows = rows_of("xeon_amx", "conv1d by threads")
    rows = [
        conv3d | {f"conv1d {key}": value for key, value in other.items()}
        for conv3d, other in zip(rows_of("xeon_amx", "conv3d by threads"), conv1d_rows, strict=True)
    ]
    return by_column(
        rows,
        {
            "threads": shape,
            "conv3d, `amx`, TFLOP/s": figure("convstep", 2),
            "bare oneDNN": figure("bare", 2),
            "conv1d in place, GB/s": figure("conv1d in_place", 1),
            "`copy_`": figure("conv1d copy", 1),
            "conv1d into new tensors, GB/s": figure("conv1d convstep", 1),
            "`clone`": figure("conv1d clone", 1),
        },
    )


TABLES: dict[str, Callable[[], Table]] = {
    "benchmark": benchmark,
    "options": options,
    "wide": wide,
    "layers": lambda: by_row(rows_of("h100", "conv3d layers"), beside_bare("cuDNN")),
    "regime": lambda: by_row(rows_of("h100", "conv3d regime"), beside_bare("cuDNN")),
    "odd": lambda: by_row(rows_of("h100", "conv3d odd"), beside_bare("cuDNN", fast=False)),
    "fp32": fp32,
    "decodes": decodes,
    "decode errors": decode_errors,
    "tiles": lambda: by_row(
        rows_of("h100_tiles", "decodes, tiled"), WHOLE_CALLS | {"with fast math": cost("fast")}
    ),
    "streams": streams,
    "bands": bands,
    "encodes": lambda: by_row(rows_of("h100_decodes", "encodes, resident"), WHOLE_CALLS),
    "fp32 model": fp32_model,
    "prompts": lambda: prompts("h100"),
    "conv1d": conv1d,
    "serving latency": lambda: by_column(
        rows_of("h100", "serving latency"),
        {"B": shape, "(slots, D, L)": figure("slots_D_L", 1), "(slots, L, D)": figure("slots_L_D", 1)},
    ),
    "serving variants": serving_variants,
    "host time": lambda: by_column(rows_of("h100", "host time"), {"call": shape, "µs": figure("time", 1)}),
    "cpu kernels": cpu_kernels,
    "cpu decodes": cpu_decodes,
    "cpu prompts": lambda: prompts("xeon_amx"),
    "scaling": scaling,
}


def markdown(table: Table) -> str:
    heading, *lines = (
        f"| {' | '.join(cells)} |\n".replace(" x ", " \N{MULTIPLICATION SIGN} ") for cells in table
    )
    return "".join([heading, "|---" * (heading.count("|") - 1) + "|\n", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", action="store_true", help="write nothing, and fail if a table is out of date"
    )
    check = parser.parse_args().check
    page = PAGE.read_text(encoding="utf-8")
    written = PLACE.sub(lambda place: f"{place[1]}\n{markdown(TABLES[place[2]]())}\n{place[3]}", page)
    if not check:
        PAGE.write_text(written, encoding="utf-8")
    elif written != page:
        raise SystemExit("docs/performance.md does not match docs/results/: run bench/tables.py")


if __name__ == "__main__":
    main()
