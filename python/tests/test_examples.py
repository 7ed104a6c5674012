import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch
from vaes import build, counting

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_streaming_example_decodes_each_chunk(capsys):
    with counting() as calls:
        runpy.run_path(EXAMPLES / "stream_video.py")["main"]()
    assert capsys.readouterr().out.splitlines() == [f"(1, 3, {frames}, 32, 32)" for frames in (1, 8, 4)]
    assert calls["channels-last"] > 0


def test_the_decode_example_loads_a_folder(tmp_path, monkeypatch, capsys):
    build(dtype=torch.float32).save_pretrained(tmp_path / "vae")
    monkeypatch.setattr(sys, "argv", ["decode_video.py", "--model", str(tmp_path), "--size", "5", "32", "32"])
    runpy.run_path(EXAMPLES / "decode_video.py")["main"]()
    stock, exact, fast = map(float, re.findall(r"(\S+) from fp32", capsys.readouterr().out))
    assert exact <= 1.1 * stock
    assert max(exact, fast) < 3e-2


def test_rows_split_over_two_ranks():
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--master-port=29641",
    ]
    output = subprocess.check_output(
        [sys.executable, *launch, EXAMPLES / "split_rows.py"], text=True, timeout=300
    )
    assert output.count("equals the unsplit result: True") == 2
