// Finding a tile, and addressing memory in few instructions.
#pragma once

#include "../element.cuh"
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

constexpr int kStripThreads = CS_STRIP_TILES * kWarp;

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
