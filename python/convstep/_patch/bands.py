"""A decoder's frames, split by rows over the ranks of a torch.distributed group.

A rank's *band* is its own rows, and beside each neighbour a *ghost* row. Layers run on the band as on a whole
frame, which spoils the ghosts. So they are fetched anew, in place, before each convolution that looks across
rows, and no tensor is padded or joined for that. Rows are the last dimension but one.

The functions at the end do nothing unless a decode is being split.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class _Band:
    """This rank's part of frames that are `height` rows high where they are split."""

    def __init__(self, group: Any, height: int) -> None:
        self.group, rank, ranks = group, dist.get_rank(group), dist.get_world_size(group)
        self.counts = [height // ranks + (each < height % ranks) for each in range(ranks)]
        # A rank without rows decodes the first one all alone, and so learns the result's shape.
        is_idle = rank >= height
        self.first = 0 if is_idle else sum(self.counts[:rank])
        self.count = max(self.counts[rank], 1)
        self.above = rank - 1 if 0 < rank < height else None
        self.below = rank + 1 if rank + 1 < min(ranks, height) else None
        self.ghosts = (int(self.above is not None), int(self.below is not None))

    def own_rows(self, x: Tensor) -> tuple[int, int]:
        """The first and the end. An upsampling since the last `cut` has multiplied the ghosts too."""
        scale = x.shape[-2] // (self.count + sum(self.ghosts))
        return scale * self.ghosts[0], scale * (self.ghosts[0] + self.count)

    def cut(self, x: Tensor, first: int, end: int) -> Tensor:
        """Those rows, and one ghost for each neighbour."""
        self.count = end - first
        return x[..., first - self.ghosts[0] : end + self.ghosts[1], :]

    def refresh(self, x: Tensor) -> None:
        first, end = self.own_rows(x)
        transfers, arrivals = [], {}
        for peer, edge, ghost in ((self.above, first, first - 1), (self.below, end - 1, end)):
            if peer is not None:
                sent = x[..., edge, :].contiguous()
                arrivals[ghost] = torch.empty_like(sent)
                transfers += [
                    dist.P2POp(dist.isend, sent, group=self.group, group_peer=peer),
                    dist.P2POp(dist.irecv, arrivals[ghost], group=self.group, group_peer=peer),
                ]
        for request in dist.batch_isend_irecv(transfers) if transfers else []:
            request.wait()
        for ghost, row in arrivals.items():
            x[..., ghost, :] = row

    def join(self, x: Tensor) -> Tensor:
        first, end = self.own_rows(x)
        scale = (end - first) // max(self.counts[dist.get_rank(self.group)], 1)
        # all_gather takes equal parts, and the first rank's is the largest.
        own = x.new_empty(*x.shape[:-2], scale * self.counts[0], x.shape[-1])
        own[..., : end - first, :] = x[..., first:end, :]
        parts = [torch.empty_like(own) for _ in self.counts]
        dist.all_gather(parts, own, self.group)
        return torch.cat(
            [part[..., : scale * rows, :] for part, rows in zip(parts, self.counts, strict=True)], -2
        )


class _Split:
    """One decode over a group. It has a band from `split` to `join`, in each call of the decoder."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.band: _Band | None = None


_split: ContextVar[_Split | None] = ContextVar("convstep.split", default=None)


@contextmanager
def splitting(group: Any) -> Iterator[None]:
    token = _split.set(_Split(group))
    try:
        yield
    finally:
        _split.reset(token)


def _current() -> _Split | None:
    return None if torch.compiler.is_compiling() else _split.get()


def is_splitting() -> bool:
    return _current() is not None


def split(x: Tensor) -> Tensor:
    """This rank's band of whole frames."""
    if (now := _current()) is None:
        return x
    band = now.band = _Band(now.group, x.shape[-2])
    return band.cut(x, band.first, band.first + band.count)


def trim(x: Tensor) -> Tensor:
    """Drops the ghosts that an upsampling has added."""
    if (now := _current()) is None or now.band is None:
        return x
    return now.band.cut(x, *now.band.own_rows(x))


def refresh(x: Tensor) -> None:
    """Overwrites the ghost next to each edge with the neighbour's row."""
    if (now := _current()) is not None and now.band is not None:
        now.band.refresh(x)


def join(x: Tensor) -> Tensor:
    """The whole frames, on every rank."""
    if (now := _current()) is None or now.band is None:
        return x
    band, now.band = now.band, None
    return band.join(x)
