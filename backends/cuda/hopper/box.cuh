// A box is 16 channels of a halo tile's pixels in shared memory, still in the layout of their source. Builder
// warps move it into one half of a halo tile. For a frame pair, a stage of the pipeline holds two boxes.
//
// Rows and columns count from the halo's corner, as in a halo tile. write_carry() can read a
// ChannelsLastBox or a PlanarBox.
#pragma once

#include "tile.cuh"

namespace convstep {

template <class Tile, int Pixels> struct BoxSize {
  static constexpr int kChannels = CS_BOX_CHANNELS, kRows = Tile::HaloTile::kRows,
                       kColumns = Tile::HaloTile::kColumns;
  static constexpr int kPixels = Pixels, kBytes = Pixels * kChannels * 2, kRowsInFlight = 8;
  static constexpr int kToSecond = (kBytes + CS_STAGE_ALIGNMENT - 1) & -CS_STAGE_ALIGNMENT;
};

// [pixel][channel], with the pixels in the halo tile's order.
template <class Tile> struct ChannelsLastBox : BoxSize<Tile, cs_box_pixels(Tile::kShape, false)> {
  static constexpr bool kPlanar = false;
  static constexpr int kPixelBytes = CS_BOX_CHANNELS * 2;
  uint32_t base;

  CS_DEVICE explicit ChannelsLastBox(uint32_t base) : base(base) {}

  CS_DEVICE uint32_t address(int row, int column, int channel) const {
    const auto order = Tile::halo_tile(0, this->kPixels / this->kColumns);
    return base + swizzled<kPixelBytes>((row * order.row_step + column * order.column_step) * kPixelBytes +
                                        channel * 2);
  }
};

// [row][channel][column]. A line, which is one row of one channel, has a margin to each side of the tile.
template <class Tile> struct PlanarBox : BoxSize<Tile, cs_box_pixels(Tile::kShape, true)> {
  static constexpr bool kPlanar = true;
  static constexpr int kMargin = cs_box_margin(Tile::kShape);
  static constexpr int kLineBytes = cs_planar_box_columns(Tile::kShape) * 2,
                       kRowBytes = CS_BOX_CHANNELS * kLineBytes;
  uint32_t base;

  CS_DEVICE explicit PlanarBox(uint32_t base) : base(base) {}

  CS_DEVICE uint32_t address(int row, int column, int channel) const {
    return base + row * kRowBytes + swizzled<kLineBytes>(channel * kLineBytes + (kMargin + column - 1) * 2);
  }

  // The swizzled offset that lies `columns` to the right of another. The swizzle is its own inverse.
  static CS_DEVICE uint32_t further_right(uint32_t offset, int columns) {
    return swizzled<kLineBytes>(swizzled<kLineBytes>(offset) + columns * 2);
  }
};

// [row][channel][column] too, for a source whose lines start anywhere. A line holds the aligned 16-byte
// vectors that its pixels lie in, so they start at the same offset as they do within 16 bytes of global
// memory: the line's skew. Nothing is padded: pixels outside the frame hold anything.
template <class Tile> struct UnalignedBox : BoxSize<Tile, Tile::HaloTile::kRows * CS_UNALIGNED_BOX_COLUMNS> {
  static constexpr int kLineBytes = CS_UNALIGNED_BOX_COLUMNS * 2, kRowBytes = CS_BOX_CHANNELS * kLineBytes;
  static constexpr int kLineVecs = (Tile::HaloTile::kColumns + 2 * (kVecElements - 1)) / kVecElements;
  static constexpr int kSpareVec = kLineBytes - 16; // each line's last 16 bytes hold no pixels
  static_assert(16 * kLineVecs <= kSpareVec);

  // The address of the halo's corner in the source, for one channel. It may lie outside the frame.
  static CS_DEVICE const uint16_t *corner(const cs_conv3d &p, const Origin &origin, cs_frame frame,
                                          int channel) {
    return cs_at(&p.sources[frame.source], origin.batch, channel, frame.index,
                 origin.row - cs_leading_padding(p.rows), origin.column - cs_leading_padding(p.columns));
  }
};

// Under CS_LOAD_BOXES, the cache and x may differ in layout. Those of a frame pair do not.
template <class Tile> CS_DEVICE bool is_planar(const Params &p, cs_frame frame) {
  return Tile::kTakesPlanar && p.config.source_layouts[Tile::kPairs ? CS_X : frame.source] == CS_PLANAR;
}

} // namespace convstep
