// A halo tile is what both direct conv3d kernels multiply: the input pixels that an output tile reads, for
// one frame and one K-block of 32 channels, in shared memory. Each pixel is a swizzled 64-byte row of a
// matrix operand, so a spatial tap is only another start address.
#pragma once

#include "conv3d.h"
#include "ptx.cuh"

namespace convstep {

constexpr int kVecsPerPixel = CS_K_BLOCK / kVecElements;

// The first output of a tile. Its row and column are also the padded position of its halo tile's corner.
struct Origin {
  int batch, frame, row, column, channel;
};

// For Rows x Columns outputs. Rows and columns count from the halo's corner, and their steps are in pixels.
template <int Rows, int Columns> struct HaloTile {
  static constexpr int kRows = Rows + CS_HALO, kColumns = Columns + CS_HALO, kPixels = kRows * kColumns;
  static constexpr int kChannels = CS_K_BLOCK, kRowsInFlight = 4;
  static constexpr bool kPlanar = false, kStoresPlanar = false;
  uint32_t base; // a multiple of 512, the period of the swizzle
  int row_step, column_step;

  // Of a pixel's 16 bytes from `channel` on.
  CS_DEVICE uint32_t address(int row, int column, int channel) const {
    return base + swizzled<CS_K_BLOCK_BYTES>((row * row_step + column * column_step) * CS_K_BLOCK_BYTES +
                                             channel * 2);
  }
};

// Those of a halo tile's `count` rows or columns that lie inside the frame, for the tile that starts at
// `first`.
CS_DEVICE cs_range part_inside(cs_axis axis, int first, int count) {
  const int corner = first - cs_leading_padding(axis);
  return {corner < 0, min(axis.size - corner, count)};
}

} // namespace convstep
