// Stream-K's handover of an unfinished tile, from a consumer warp to the same warp of a later block. See
// cs_schedule in config.h.
//
// The reader spins, so the writer must be running or have run. The grid has at most one block for each SM,
// and on a GPU that the kernel has to itself all are resident at once. Where fewer SMs are free, this relies
// on blocks being dispatched in the order of their index: a block only ever waits for a lower one. CUDA does
// not promise that order, but NVIDIA's GPUs keep it.
#pragma once

#include "tile.cuh"

namespace convstep {

template <class Tile> class PartialSums {
public:
  using Accumulators = float[Tile::kAccumulators];
  using Stash = uint32_t[Tile::kStashWords + 1];

  CS_DEVICE PartialSums(const Params &p, int warp) : p(p), warp(warp) {}

  CS_DEVICE void write(const Accumulators &accumulators, const Stash &stash, bool stash_too) {
    uint4 *to = place_of(blockIdx.x);
    CS_UNROLL
    for (int i = 0; i < Tile::kAccumulators; i += 4, to += kWarp)
      __stcg(reinterpret_cast<float4 *>(to),
             make_float4(accumulators[i], accumulators[i + 1], accumulators[i + 2], accumulators[i + 3]));
    if (stash_too) {
      CS_UNROLL
      for (int i = 0; i < Tile::kStashWords; i += 4, to += kWarp)
        __stcg(to, make_uint4(stash[i], stash[i + 1], stash[i + 2], stash[i + 3]));
    }
    is_unpublished = true;
  }

  // Raises the flag, if write() has been called since. That release waits for the sums to reach L2, so the
  // main loop does it a K-step later, when the tensor cores have work to do meanwhile.
  CS_DEVICE void publish() {
    if (!is_unpublished)
      return;
    __syncwarp();
    if (lane_index() == 0)
      raise_flag(flag_of(blockIdx.x));
    __syncwarp();
    is_unpublished = false;
  }

  // From the block at the same place in the group before. It lowers that block's flag again, for a second
  // launch on the same workspace.
  CS_DEVICE void read(Accumulators &accumulators, Stash &stash, bool stash_too) {
    const int block = blockIdx.x - p.config.schedule.group_size.value * p.config.schedule.cluster_size;
    const uint4 *from = place_of(block);
    publish();
    wait_for_flag(flag_of(block));
    __syncwarp();
    CS_UNROLL
    for (int i = 0; i < Tile::kAccumulators; i += 4, from += kWarp) {
      const float4 v = __ldcg(reinterpret_cast<const float4 *>(from));
      accumulators[i] = v.x, accumulators[i + 1] = v.y, accumulators[i + 2] = v.z, accumulators[i + 3] = v.w;
    }
    if (stash_too) {
      CS_UNROLL
      for (int i = 0; i < Tile::kStashWords; i += 4, from += kWarp) {
        const uint4 v = __ldcg(from);
        stash[i] = v.x, stash[i + 1] = v.y, stash[i + 2] = v.z, stash[i + 3] = v.w;
      }
    }
    __syncwarp();
    if (lane_index() == 0)
      *flag_of(block) = 0;
    __syncwarp();
  }

private:
  const Params &p;
  const int warp;
  bool is_unpublished = false;

  CS_DEVICE unsigned *flag_of(int block) const { return p.flags + block * kConsumerWarps + warp; }

  CS_DEVICE uint4 *place_of(int block) const {
    return static_cast<uint4 *>(p.partials) +
           (block * kConsumerWarps + warp) * (CS_MAX_LIVE_WORDS / 4) * kWarp + lane_index();
  }
};

} // namespace convstep
