// Dealing tiles out to warps, finding them, and addressing memory in few instructions.
#pragma once

#include "../element.cuh"
#include "../launch.cuh"
#include "params.h"

namespace convstep::staged {

constexpr int kIn = CS_INPUT_SIDE, kOut = CS_OUTPUT_SIDE;

// Where a tile of a band lies: its first output pixel.
struct Tile {
  int batch, row, column;

  CS_DEVICE Tile(const cs_band &band, int index) {
    const unsigned tile = band.first_tile + index, line = tile / band.tile_columns;
    batch = line / band.tile_rows;
    row = line % band.tile_rows * kOut;
    column = tile % band.tile_columns * kOut;
  }
};

// A warp's work: one group of channels of one tile. At the end of a grid, the tile may lie past the band's
// last.
struct Job {
  int tile, first_channel;

  CS_DEVICE int channel() const { return first_channel + 2 * lane_index(); }
};

// A block takes one group of a strip of consecutive tiles, so that it can transpose them.
struct ByStrip {
  static constexpr int kThreads = CS_STRIP_TILES * kWarp;

  static Grid grid(int tiles, int channels, int frames) {
    return {dim3(channels / CS_GROUP_CHANNELS, cs_ceil_div(tiles, CS_STRIP_TILES), frames), kThreads};
  }

  static CS_DEVICE Job job(int) {
    return {static_cast<int>(blockIdx.y) * CS_STRIP_TILES + warp_index(),
            static_cast<int>(blockIdx.x) * CS_GROUP_CHANNELS};
  }
};

// Consecutive warps take consecutive groups, which is the order of channels-last memory.
struct ByGroup {
  static constexpr int kWarps = 4, kThreads = kWarps * kWarp;

  static Grid grid(int tiles, int channels, int frames) {
    return {dim3(cs_ceil_div(tiles * (channels / CS_GROUP_CHANNELS), kWarps), 1, frames), kThreads};
  }

  static CS_DEVICE Job job(int channels) {
    const unsigned index = blockIdx.x * kWarps + warp_index(), groups = channels / CS_GROUP_CHANNELS;
    return {static_cast<int>(index / groups), static_cast<int>(index % groups) * CS_GROUP_CHANNELS};
  }
};

CS_DEVICE uint32_t &word_at(uint16_t *low) { return *reinterpret_cast<uint32_t *>(low); }

// Keeps the compiler from taking an address apart, which makes each one that follows from it cost several
// 64-bit multiplies.
CS_DEVICE int64_t opaque(int64_t value) {
  asm("" : "+l"(value));
  return value;
}

CS_DEVICE uint16_t *opaque(uint16_t *address) {
  asm("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

} // namespace convstep::staged
