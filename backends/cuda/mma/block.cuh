// What the warps of the portable conv3d kernel agree on: a block's tile, its steps and its shared memory.
#pragma once

#include "../patch.cuh"

namespace convstep::mma {

constexpr int kSide = CS_MMA_TILE_SIDE, kPhases = 3;
constexpr int kMathWarps = 4, kLoadingWarps = 2, kThreads = (kMathWarps + kLoadingWarps) * kWarp;

// Each row is swizzled on its own, so that rows differ by constants.
struct Patch {
  static constexpr int kRows = kSide + 2, kColumns = kSide + 2;
  static constexpr int kBytes = (kRows * kColumns * CS_CHUNK_BYTES + 511) / 512 * 512;
  uint32_t base;

  CS_DEVICE uint32_t address(int row, int column, int group) const {
    return base + row * kColumns * CS_CHUNK_BYTES +
           swizzled<CS_CHUNK_BYTES>(column * CS_CHUNK_BYTES + group * 16);
  }
};

// Two patches, then a slot of weights for each phase.
template <int Channels> struct Shared {
  static constexpr int kBytes = 2 * Patch::kBytes + kPhases * 3 * Channels * CS_CHUNK_BYTES;
  uint32_t base;

  CS_DEVICE Patch patch(int buffer) const { return {base + buffer * Patch::kBytes}; }

  CS_DEVICE uint32_t weights(int phase, int row_tap, int channel, int group) const {
    return base + 2 * Patch::kBytes + (3 * phase + row_tap) * Channels * CS_CHUNK_BYTES +
           swizzled<CS_CHUNK_BYTES>(channel * CS_CHUNK_BYTES + group * 16);
  }
};

CS_DEVICE Origin locate(const cs_mma_params &params) {
  unsigned rest = blockIdx.x;
  const auto take = [&](unsigned count) {
    const int digit = rest % count;
    rest /= count;
    return digit;
  };
  Origin origin;
  origin.channel = take(params.channel_tiles) * params.tile_channels;
  origin.frame = take(params.conv.size.frame);
  origin.column = take(params.column_tiles) * kSide;
  origin.row = take(params.row_tiles) * kSide;
  origin.batch = rest;
  return origin;
}

// Time taps run fastest, because the blocks of the next two frames are at the same chunk.
struct Step {
  int first_tap, tap, chunk = 0, buffer = 0;

  CS_DEVICE Step(const cs_conv3d &p, const Origin &origin)
      : first_tap(max(p.absent_frames - origin.frame, 0)), tap(first_tap) {}

  CS_DEVICE Step next() const {
    Step step = *this;
    step.chunk += tap == 2;
    step.tap = tap == 2 ? first_tap : tap + 1;
    step.buffer ^= 1;
    return step;
  }

  // From the chunk's first on. Past the last step there are none.
  CS_DEVICE int channels(const cs_conv3d &p) const {
    return static_cast<int>(p.in_channels) - chunk * CS_CHUNK;
  }
};

// All warps meet before each phase, and after the last. Each role comes from its own code, which bar.sync and
// __syncthreads() forbid.
CS_DEVICE void meet() { asm volatile("barrier.sync 1, %0;" ::"n"(kThreads) : "memory"); }

// As save_patch(), and quicker to a planar tensor.
template <int Warps>
CS_DEVICE void save(const cs_conv3d &p, const cs_volume &out, cs_layout layout, int channels, Patch from,
                    const Origin &to, bool zeros, int warp) {
  const int lane = lane_index();
  if (layout != CS_PLANAR || zeros)
    return save_patch<Warps * kWarp>(p, out, layout, channels, from, to, zeros, warp * kWarp + lane);
  // Of two rows' pixels, the one whose address a lane gives so that, once the four matrices are transposed,
  // each lane holds a channel of eight successive ones.
  const int pixel = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
  const int column = to.column + lane % 2 * 8, row = to.row + lane / 2 % 2;
#pragma unroll 1
  for (int group = warp; group < kGroups; group += Warps) {
    const int channel = to.channel + group * kGroup + lane / 4;
    const int rows = channel < channels && column < p.size.column ? static_cast<int>(p.size.row) - row : 0;
    uint16_t *first = cs_at(&out, to.batch, channel, to.frame, row, column);
    Vec128 runs[kSide / 2];
    CS_UNROLL
    for (int top = 0; top < kSide; top += 2)
      runs[top / 2] = load_matrices<true>(from.address(1 + top + pixel / kSide, 1 + pixel % kSide, group));
    CS_UNROLL
    for (int top = 0; top < kSide; top += 2, advance(first, 2 * out.row))
      if (top < rows)
        *reinterpret_cast<Vec128 *>(first) = runs[top / 2];
  }
}

} // namespace convstep::mma
