// The padding around a frame, written into a halo tile after its other pixels.
#pragma once

#include "tile.cuh"

namespace convstep {

template <class HaloTile> CS_DEVICE bool touches_border(const cs_conv3d &p, const Origin &origin) {
  const cs_range rows = part_inside(p.rows, origin.row, HaloTile::kRows),
                 columns = part_inside(p.columns, origin.column, HaloTile::kColumns);
  return rows.end - rows.begin < HaloTile::kRows || columns.end - columns.begin < HaloTile::kColumns;
}

// Writes the ring of pixels just outside the frame, from pixels inside it or as zeros. Those further out
// reach no output that is stored.
template <int Threads, class HaloTile>
CS_DEVICE void write_padding(const cs_conv3d &p, const HaloTile &tile, const Origin &origin, int thread) {
  const cs_range rows = part_inside(p.rows, origin.row, HaloTile::kRows),
                 columns = part_inside(p.columns, origin.column, HaloTile::kColumns);
  const int channel = thread % kVecsPerPixel * kVecElements;
  const int top = origin.row - cs_leading_padding(p.rows),
            left = origin.column - cs_leading_padding(p.columns);
  // First the rows above and below the frame, and then the columns to its left and right.
#pragma unroll 1
  for (int i = thread / kVecsPerPixel; i < 2 * (HaloTile::kColumns + rows.end - rows.begin);
       i += Threads / kVecsPerPixel) {
    const int along = i / 2 - HaloTile::kColumns;
    const int row = along >= 0 ? rows.begin + along : i % 2 ? rows.begin - 1 : rows.end;
    const int column = along < 0 ? i / 2 : i % 2 ? columns.begin - 1 : columns.end;
    if (row < 0 || row >= HaloTile::kRows || column < 0 || column >= HaloTile::kColumns)
      continue;
    const int h = cs_source_index(p.rows, origin.row + row),
              w = cs_source_index(p.columns, origin.column + column);
    store_shared(tile.address(row, column, channel),
                 h < 0 || w < 0 ? Vec128{} : load_shared(tile.address(h - top, w - left, channel)));
  }
  __syncwarp();
}

} // namespace convstep
