// What the warps of the portable conv3d kernel agree on: a block's tile, its K-steps and its shared memory.
#pragma once

#include "../halo_tile.cuh"
#include "params.h"

namespace convstep::mma {

constexpr int kSide = CS_MMA_TILE_SIDE;
constexpr int kPhases = CS_FILTER_SIDE; // of a K-step: one for each column of the filter
constexpr int kConsumerWarps = 4, kProducerWarps = 2, kThreads = (kConsumerWarps + kProducerWarps) * kWarp;

// Like the general halo tile, but each row is swizzled on its own, so that rows lie a constant apart.
struct HaloTile {
  static constexpr int kRows = kSide + CS_HALO, kColumns = kSide + CS_HALO;
  static constexpr int kChannels = CS_K_BLOCK, kRowsInFlight = 4;
  static constexpr bool kPlanar = false, kStoresPlanar = true;
  static constexpr int kBytes = (kRows * kColumns * CS_K_BLOCK_BYTES + 511) / 512 * 512;
  uint32_t base;

  CS_DEVICE uint32_t address(int row, int column, int channel) const {
    return base + row * kColumns * CS_K_BLOCK_BYTES +
           swizzled<CS_K_BLOCK_BYTES>(column * CS_K_BLOCK_BYTES + channel * 2);
  }
};

// Two halo tiles, then one column of the filter for each phase.
template <int Channels> struct Shared {
  static constexpr int kTapBytes = Channels * CS_K_BLOCK_BYTES;
  static constexpr int kBytes = 2 * HaloTile::kBytes + CS_MAX_SPATIAL_TAPS * kTapBytes;
  uint32_t base;

  CS_DEVICE HaloTile halo_tile(int stage) const { return {base + stage * HaloTile::kBytes}; }

  CS_DEVICE uint32_t weights(int phase, int row_tap, int out_channel, int in_channel) const {
    return base + 2 * HaloTile::kBytes + (CS_FILTER_SIDE * phase + row_tap) * kTapBytes +
           swizzled<CS_K_BLOCK_BYTES>(out_channel * CS_K_BLOCK_BYTES + in_channel * 2);
  }
};

// Blocks that read the same pixels are neighbours in the grid. Each call reads the block's index anew, so
// that no origin holds registers through the main loop.
CS_DEVICE Origin locate(const cs_mma_params &params) {
  unsigned rest;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(rest));
  const auto take = [&](unsigned count) {
    const int digit = rest % count;
    rest /= count;
    return digit;
  };
  Origin origin;
  origin.channel = take(params.plan.channel_tiles.value) * params.plan.tile_channels;
  origin.frame = take(params.conv.size.frame);
  origin.column = take(params.plan.column_tiles) * kSide;
  origin.row = take(params.plan.row_tiles) * kSide;
  origin.batch = rest;
  return origin;
}

// One K-block of one time tap. Time taps run fastest: the blocks of the next two output frames are then at
// the same K-block, and find it in L2.
struct KStep {
  int first_time_tap, time_tap, k_block = 0, stage = 0;

  CS_DEVICE KStep(const cs_conv3d &p, const Origin &origin)
      : first_time_tap(cs_first_time_tap(&p, origin.frame)), time_tap(first_time_tap) {}

  CS_DEVICE KStep next(const cs_conv3d &p) const {
    const bool wraps = time_tap == p.history_frames;
    KStep step = *this;
    step.k_block += wraps;
    step.time_tap = wraps ? first_time_tap : time_tap + 1;
    step.stage ^= 1;
    return step;
  }

  // The input channels from this K-block's first on. Past the last K-step there are none.
  CS_DEVICE int channels(const cs_conv3d &p) const {
    return static_cast<int>(p.in_channels) - k_block * CS_K_BLOCK;
  }
};

// All warps meet before each phase, and after the last. Producers and consumers arrive from different
// instructions, which barrier.sync allows and __syncthreads() does not.
CS_DEVICE void sync_block() { asm volatile("barrier.sync 1, %0;" ::"n"(kThreads) : "memory"); }

} // namespace convstep::mma
