"""A stack of layers on frames whose rows are split over torch.distributed ranks.

Run as: torchrun --nproc-per-node 2 split_rows.py
"""

import os

import convstep
import torch
import torch.distributed as dist
from torch import Tensor


def with_halo(x: Tensor) -> tuple[Tensor, slice]:
    """Adds each neighbour's nearest row, and says where this rank's own rows now lie."""
    rank = dist.get_rank()
    edges = {rank - 1: x[..., :1, :], rank + 1: x[..., -1:, :]}
    sent = {peer: edge.contiguous() for peer, edge in edges.items() if 0 <= peer < dist.get_world_size()}
    got = {peer: torch.empty_like(edge) for peer, edge in sent.items()}
    transfers = [
        dist.P2POp(move, rows[peer], peer)
        for peer in sent
        for move, rows in ((dist.isend, sent), (dist.irecv, got))
    ]
    for request in dist.batch_isend_irecv(transfers) if transfers else []:
        request.wait()
    parts = [part for part in (got.get(rank - 1), x, got.get(rank + 1)) if part is not None]
    first = int(rank > 0)
    return torch.cat(parts, dim=3), slice(first, first + x.shape[3])


def step(x: Tensor, weights: list[Tensor], caches: list[Tensor | None]) -> Tensor:
    """One chunk of this rank's rows. A cache holds the halo too, so only new frames are exchanged."""
    for layer, weight in enumerate(weights):
        padded, own = with_halo(x)
        y, caches[layer] = convstep.causal_conv3d_cache_step(padded, caches[layer], weight)
        x = y[..., own, :]
    return x


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    torch.manual_seed(0)
    clip = torch.randn(1, 32, 6, 21, 16).to(device, torch.bfloat16)
    weights = [(torch.randn(32, 32, 3, 3, 3) / 30).to(device, torch.bfloat16) for _ in range(3)]

    def own_rows(frames: Tensor) -> Tensor:
        return frames.tensor_split(dist.get_world_size(), dim=3)[dist.get_rank()]

    caches: list[Tensor | None] = [None] * len(weights)
    split = torch.cat([step(chunk, weights, caches) for chunk in own_rows(clip).split(2, dim=2)], dim=2)
    for weight in weights:
        clip = convstep.causal_conv3d_cache_step(clip, None, weight)[0]
    print(f"rank {dist.get_rank()} equals the unsplit result: {torch.equal(split, own_rows(clip))}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
