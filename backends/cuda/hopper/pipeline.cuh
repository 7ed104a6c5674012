// What every role in the Hopper kernel agrees on: the tile's shape, the order of work, and the rings.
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
struct Pass {
  int frame, other_frame, set;
  bool subtracts;
};

template <bool Pairs> CS_DEVICE Pass pass_at(int index) {
  if constexpr (!Pairs)
    return {index, 0, index, false};
  switch (index) {
  case 0: return {1, 2, CS_SUM_SET, false};
  case 1: return {2, 1, CS_ALTERNATING_SET, true};
  case 2: return {0, 2, 0, true};
  default: return {3, 1, 2, true};
  }
}

// Leaves the quotient in `number`, and returns the remainder.
CS_DEVICE int split_off(int &number, const cs_divisor &divisor) {
  const int whole = number;
  number = (whole + __umulhi(whole, divisor.multiplier)) >> divisor.shift;
  return whole - number * divisor.value;
}

CS_DEVICE int quotient(int number, const cs_divisor &divisor) {
  split_off(number, divisor);
  return number;
}

// The steps [begin, end) of one tile.
struct Work {
  Origin origin;
  int begin, end;
  bool resumes, parks;
};

template <class Tile> class Schedule {
public:
  CS_DEVICE explicit Schedule(const Params &p) : p(p), s(p.schedule) {}

  // A cluster takes its share backwards. So it parks first and resumes last, and hardly ever waits.
  CS_DEVICE bool next(Work &work) {
    const int cluster = blockIdx.x >> (s.cluster_size - 1), steps = s.steps.value;
    do {
      int tile = round * s.clusters.value + cluster, begin = 0, end = steps;
      if (round >= s.whole_rounds) {
        const int low = quotient(cluster * s.shared_tiles * steps, s.clusters);
        const int high = quotient((cluster + 1) * s.shared_tiles * steps, s.clusters);
        const int shared = quotient(high + steps - 1, s.steps) - 1 - (round - s.whole_rounds);
        tile = s.whole_rounds * s.clusters.value + shared;
        begin = max(low - shared * steps, 0);
        end = min(high - shared * steps, steps);
      }
      round++;
      if (tile >= s.tiles || begin >= end)
        return false;
      work.origin = locate(tile);
      const int first_live = max(cs_absent_frames(p.conv.history) - work.origin.frame, 0) * s.chunks.value;
      work.begin = max(s.first_step + begin, first_live);
      work.end = s.first_step + end;
      work.resumes = work.begin > first_live;
      work.parks = end < steps;
    } while (work.begin >= work.end);
    return true;
  }

private:
  const Params &p;
  const cs_schedule &s;
  int round = 0;

  // Tiles that read the same pixels are neighbours. The blocks of a cluster differ only in their pixels;
  // an odd one out lies past the last batch, where nothing is read or written.
  CS_DEVICE Origin locate(int rest) const {
    Origin origin;
    // Frames differ in their duties, so a cluster must not get the same one in every round.
    int frame = rest + (s.rotates_frames ? quotient(rest, s.clusters) : 0);
    origin.frame = s.first_frame + split_off(frame, s.frame_tiles) * (Tile::kPairs ? 2 : 1);
    rest = quotient(rest, s.frame_tiles);
    const int in_band = split_off(rest, s.band), pixels = split_off(rest, s.pixel_tiles);
    origin.channel = (rest * s.band.value + in_band) * Tile::kChannels;
    rest = pixels * s.cluster_size + (blockIdx.x & (s.cluster_size - 1));
    origin.column = split_off(rest, s.column_tiles) * Tile::kColumns;
    origin.row = split_off(rest, s.row_tiles) * Tile::kRows;
    origin.batch = rest;
    return origin;
  }
};

// The chunks of one pass that a piece of work covers. A pair's passes share frames, so every other one
// runs backwards, and starts with what L2 has seen last.
struct Chunks {
  int next, left, direction;

  template <bool Pairs> static CS_DEVICE Chunks of(const Params &p, const Work &work, int pass) {
    const int all = p.schedule.chunks.value, first = max(work.begin - pass * all, 0);
    const bool backwards = Pairs && pass % 2;
    return {backwards ? all - 1 - first : first, min(work.end - pass * all, all) - first, backwards ? -1 : 1};
  }

  template <class Visit> CS_DEVICE void each(Visit visit) {
#pragma unroll 1
    for (; left > 0; left--, next += direction)
      visit(next);
  }
};

// Calls visit(origin, pass, chunks) for each pass of this block, in order.
template <class Tile, class Visit> CS_DEVICE void for_each_pass(const Params &p, Visit visit) {
  Schedule<Tile> schedule(p);
  for (Work work; schedule.next(work);)
#pragma unroll 1
    for (int pass = quotient(work.begin, p.schedule.chunks); pass * p.schedule.chunks.value < work.end;
         pass++)
      visit(work.origin, pass_at<Tile::kPairs>(pass), Chunks::of<Tile::kPairs>(p, work, pass));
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

// Barriers first, then the math warps' buffers, then the rings where the host has placed them.
struct Shared {
  const Params &p;
  uint32_t base;

  CS_DEVICE Ring weights() const { return {p.weights, base, 0}; }
  CS_DEVICE Ring boxes() const { return {p.boxes, base, 1}; }
  CS_DEVICE Ring patches() const { return {p.patches, base, 2}; }
  CS_DEVICE Barrier residual(int warp) const { return {base + 3 * Ring::kBarrierBytes + 8 * warp}; }
  CS_DEVICE uint32_t buffers() const { return base + CS_BARRIER_BYTES; }
};

CS_DEVICE int lane_index() { return threadIdx.x % kWarp; }

// The same, read anew, so that addresses made from it are not kept in registers through the main loop.
CS_DEVICE int fresh_lane_index() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % kWarp;
}

// One arrival for the whole warp.
CS_DEVICE void arrive_together(Barrier barrier) {
  __syncwarp();
  barrier.arrive_if(lane_index() == 0);
}

} // namespace convstep
