// What every role in the Hopper kernel agrees on: the tile's shape, its passes, and the rings.
#pragma once

#include "../patch.cuh"
#include "params.h"
#include "ptx.cuh"

namespace convstep {

using Params = cs_hopper_params;

template <int Channels, int Rows, int Columns, bool Pairs> struct Tile {
  static constexpr cs_tile kShape = cs_make_tile(Channels, Rows, Columns, Pairs);
  static constexpr int kChannels = Channels, kRows = Rows, kColumns = Columns;
  static constexpr bool kPairs = Pairs, kWeightsFirst = kShape.weights_first,
                        kTakesPlanar = cs_takes_planar(kShape);
  // A warpgroup issues kBlocks instructions of width kWidth for each tap.
  static constexpr int kBlocks = kWeightsFirst ? 1 : kShape.group_columns / 8;
  static constexpr int kWidth = kWeightsFirst ? 8 * Columns : Channels;
  static constexpr int kSums = kBlocks * kWidth / 2; // of a thread
  // So narrow an instruction spends its time reading pixels. A thin tile reads them once for a whole filter
  // row, halo columns included, and keeps the three taps' products apart until the end.
  static constexpr bool kThin = Channels == CS_THIN_CHANNELS;
  static constexpr int kProducts = kThin ? (kBlocks + 1) * 3 * kWidth / 2 : kSums;

  // 168 registers a thread at launch. The loading warpgroup gives up what the sums need.
  static constexpr int kMathRegisters = kProducts * (Pairs ? 3 : 2) / 2 > 160 ? 224 : 208;
  static constexpr int kLoaderRegisters = 3 * 168 - 2 * kMathRegisters;
  // Beside wgmma, a load from shared memory takes some 250 cycles, so loaders ask for many at once.
  static constexpr int kQuadsInFlight = kLoaderRegisters > 56 && !Pairs ? 9 : 5;

  using Patch = convstep::Patch<Rows, Columns>;

  static CS_DEVICE Patch patch(uint32_t base, int line_pixels) {
    return kWeightsFirst ? Patch{base, 1, line_pixels} : Patch{base, Columns + 2, 1};
  }

  // Where a warpgroup's part starts within the tile.
  static CS_DEVICE int group_channel(int group) { return kShape.group_channels < Channels ? group * 64 : 0; }
  static CS_DEVICE int group_row(int group) { return Rows > 8 ? group * 8 : 0; }
  static CS_DEVICE int group_column(int group) {
    return kShape.group_columns < Columns ? group * kShape.group_columns : 0;
  }

  // A corner in a channels-last tensor map, whose dimensions are ordered so that a box lies like a patch.
  static CS_DEVICE Corner channels_last(int batch, int channel, int frame, int row, int column) {
    return {channel, kWeightsFirst ? row : column, kWeightsFirst ? column : row, frame, batch};
  }
};

// One pass over the input channels: a stream frame, counted from the tile's own, times a set of weights.
// A direct tile makes three. A pair of frames takes four instead of six, by Winograd's F(2,3):
//   m1 = (d1 + d2) (g0 + g1 + g2) / 2      y0 = m1 + m2 + (d0 - d2) g0
//   m2 = (d2 - d1) (g0 - g1 + g2) / 2      y1 = m1 - m2 + (d3 - d1) g2
// The last pair of an odd number of frames goes on to make the third directly.
struct Pass {
  int frame, set, output;
  int other_frame, other_sign; // which is 0 if there is no other
};

static __constant__ const Pass kPairPasses[CS_TRIPLE_PASSES] = {{1, CS_SUM_SET, 0, 2, 1},
                                                                {2, CS_ALTERNATING_SET, 0, 1, -1},
                                                                {0, 0, 0, 2, -1},
                                                                {3, 2, 1, 1, -1},
                                                                {3, 1, 2},
                                                                {2, 0, 2},
                                                                {4, 2, 2}};

template <bool Pairs> CS_DEVICE Pass pass_at(int index) {
  return Pairs ? kPairPasses[index] : Pass{index, index};
}

// 1 where the last chunk holds no more than 16 channels, else 2.
CS_DEVICE int halves_of(const Params &p, int chunk) {
  return chunk * CS_CHUNK + CS_BOX_CHANNELS < static_cast<int>(p.conv.in_channels) ? 2 : 1;
}

// One role's place in a ring of slots, each with a barrier for "full" and one for "empty".
class Ring {
public:
  CS_DEVICE Ring(const cs_ring &layout, uint32_t shared, int index)
      : layout(layout), shared(shared), barriers(shared + index * kBarrierBytes) {}

  static constexpr int kBarrierBytes = CS_MAX_RING_DEPTH * 16;

  CS_DEVICE void init(int fillers, int readers) const {
    for (int i = 0; i < layout.depth; i++) {
      Barrier{barriers + 16 * i}.init(fillers);
      Barrier{barriers + 16 * i + 8}.init(readers);
    }
  }

  CS_DEVICE uint32_t data() const { return shared + layout.offset + slot * layout.slot_bytes; }
  CS_DEVICE Barrier full() const { return {barriers + 16 * slot}; }
  CS_DEVICE Barrier empty() const { return {barriers + 16 * slot + 8}; }
  CS_DEVICE void wait_full() const { full().wait(parity); }
  CS_DEVICE void wait_empty() const { empty().wait(parity ^ 1); }

  CS_DEVICE void catch_up(const Ring &leader) {
    slot = leader.slot;
    parity = leader.parity;
  }

  CS_DEVICE void advance() {
    if (++slot == layout.depth) {
      slot = 0;
      parity ^= 1;
    }
  }

private:
  const cs_ring &layout;
  const uint32_t shared, barriers;
  int slot = 0;
  uint32_t parity = 0;
};

// Barriers and the agenda first, then the math warps' buffers, then the rings where the host has placed them.
struct Shared {
  const Params &p;
  uint32_t base;

  CS_DEVICE Ring weights() const { return {p.weights, base, 0}; }
  CS_DEVICE Ring boxes() const { return {p.boxes, base, 1}; }
  CS_DEVICE Ring patches() const { return {p.patches, base, 2}; }
  CS_DEVICE Ring agenda() const { return {p.agenda, base, 3}; }
  CS_DEVICE Barrier residual(int warp) const { return {base + 4 * Ring::kBarrierBytes + 8 * warp}; }
  CS_DEVICE uint32_t buffers() const { return base + CS_BARRIER_BYTES; }
};

// One arrival for the whole warp.
CS_DEVICE void arrive_together(Barrier barrier) {
  __syncwarp();
  barrier.arrive_if(lane_index() == 0);
}

} // namespace convstep
