"""Draws the README's chart from the JSON that compare.py writes."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

SERIES = {
    "torch": ("PyTorch's step", "#c9c9c9"),
    "bare": ("bare cuDNN", "#7f8c99"),
    "convstep": ("convstep, whole step", "#1668b8"),
    "fast": ("with fast math", "#0b3a68"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    report = json.loads(options.results.read_text())
    rows = report["sections"]["conv3d benchmark"]["rows"]

    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for place, (key, (label, colour)) in enumerate(SERIES.items()):
        positions = [i + (place - 1.5) * 0.22 for i in range(len(rows))]
        axes.bar_label(
            axes.bar(positions, [row[key] for row in rows], 0.2, label=label, color=colour),
            fmt="%.0f",
            fontsize=8,
        )
    axes.set_xticks(range(len(rows)), [",".join(map(str, row["shape"])) for row in rows], fontsize=8)
    axes.set(ylabel="TFLOP/s", xlabel=f"B, Cin, Cout, Tc, H, W; bf16 on an {report['machine']}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(SERIES), frameon=False)
    figure.savefig(options.chart, dpi=110)


if __name__ == "__main__":
    main()
