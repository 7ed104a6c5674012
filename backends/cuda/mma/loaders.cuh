// The portable conv3d kernel's three ways of filling a halo tile, a third of its rows in each phase.
//
// A loader has two members. load() starts a phase's loads into registers at the end of the phase before, so
// that a whole phase hides their latency, and store() puts them into shared memory.
#pragma once

#include "../gather.cuh"
#include "block.cuh"

namespace convstep::mma {

// What a K-step's halo tile is made from.
struct KBlock {
  const cs_volume &source;
  const uint16_t *first; // at the frame's first pixel
  int channels;
};

// For any strides. A thread gathers two pixels in each phase.
template <class Bits> class StridedLoader {
public:
  CS_DEVICE explicit StridedLoader(int warp)
      : thread(warp * kWarp + lane_index()), row(min(thread, kPixels - 1) / HaloTile::kColumns),
        column(min(thread, kPixels - 1) % HaloTile::kColumns) {}

  CS_DEVICE void load(const cs_conv3d &p, const Origin &origin, const KBlock &from, int phase) {
    CS_UNROLL
    for (int i = 0; i < kHeld; i++)
      held[i].load(find_pixel(p, from.source, from.first, origin, row_of(phase, i), column),
                   from.source.channel, from.channels);
  }

  CS_DEVICE void store(const cs_conv3d &, const Origin &, const KBlock &, HaloTile to, int phase) const {
    CS_UNROLL
    for (int i = 0; i < kHeld; i++)
      if (thread < kPixels)
        held[i].store(to, row_of(phase, i), column);
  }

private:
  static constexpr int kHeld = 2, kRows = HaloTile::kRows / kPhases / kHeld,
                       kPixels = kRows * HaloTile::kColumns;
  static_assert(kPixels <= kProducerWarps * kWarp && kRows * kHeld * kPhases == HaloTile::kRows);
  const int thread, row, column;
  GatheredPixel<Bits> held[kHeld];

  CS_DEVICE int row_of(int phase, int i) const { return (phase * kHeld + i) * kRows + row; }
};

// For planar sources, which it transposes in registers. A thread takes eight channels of the left or the
// right half of a row: 16 bytes of each, and the halo pixel on that side.
class PlanarLoader {
public:
  CS_DEVICE explicit PlanarLoader(int warp)
      : row((warp * kWarp + lane_index()) / (2 * kVecsPerPixel)),
        channel(lane_index() / 2 % kVecsPerPixel * kVecElements), side(lane_index() % 2) {}

  CS_DEVICE void load(const cs_conv3d &p, const Origin &origin, const KBlock &from, int phase) {
    const SourceIndex h(p.rows, origin.row + phase * kRows + row),
        w(p.columns, origin.column + halo_column(p, origin));
    const uint16_t *line = from.first + h.index * from.source.row + channel * from.source.channel;
    const uint16_t *vec = line + origin.column + side * kVecElements, *pixel = line + w.index;
    const int channels = h.exists & row < kRows ? from.channels - channel : 0;
    const int vec_channels = is_inside(p, origin) ? channels : 0, halo_channels = w.exists ? channels : 0;
    CS_UNROLL
    for (int c = 0; c < kVecElements; c++, advance(vec, from.source.channel)) {
      const Vec128 pixels = c < vec_channels ? load_vec(vec) : Vec128{};
      CS_UNROLL
      for (int word = 0; word < 4; word++)
        words[word][c] = pixels.word[word];
    }
    CS_UNROLL
    for (int c = 0; c < kVecElements; c++, advance(pixel, from.source.channel))
      halo[c] = c < halo_channels ? load_element(pixel) : 0;
  }

  CS_DEVICE void store(const cs_conv3d &p, const Origin &origin, const KBlock &, HaloTile to,
                       int phase) const {
    if (row >= kRows)
      return;
    const int tile_row = phase * kRows + row;
    // The two sides store a word's two pixels in opposite order, and so to different banks.
    CS_UNROLL
    for (int i = 0; i < kVecElements; i++)
      store_shared(to.address(tile_row, 1 + side * kVecElements + (i ^ side), channel),
                   join_halves(words[i / 2], i % 2 != side));
    store_shared(to.address(tile_row, halo_column(p, origin), channel), join_halves(halo, false));
  }

private:
  static constexpr int kRows = HaloTile::kRows / kPhases;
  static_assert(kSide == 2 * kVecElements && kRows * 2 * kVecsPerPixel <= kProducerWarps * kWarp);
  const int row, channel, side;
  uint32_t words[4][kVecElements], halo[kVecElements];

  CS_DEVICE bool is_inside(const cs_conv3d &p, const Origin &origin) const {
    return origin.column + side * kVecElements < p.columns.size;
  }

  // Where the frame ends halfway through the tile, so does the right halo.
  CS_DEVICE int halo_column(const cs_conv3d &p, const Origin &origin) const {
    return side * (is_inside(p, origin) ? kSide + 1 : kVecElements + 1);
  }
};

// For channels-last sources, which need no registers: four lanes copy a pixel with cp.async. The first phase
// asks for the whole halo tile, so that it lands within the K-step.
class ChannelsLastLoader {
public:
  CS_DEVICE explicit ChannelsLastLoader(int warp) : warp(warp) {}

  CS_DEVICE void load(const cs_conv3d &, const Origin &, const KBlock &, int) const {}

  CS_DEVICE void store(const cs_conv3d &p, const Origin &origin, const KBlock &from, HaloTile to,
                       int phase) const {
    if (phase > 0)
      return;
    const int channel = lane_index() % kVecsPerPixel * kVecElements;
#pragma unroll 1
    for (int column = lane_index() / kVecsPerPixel; column < HaloTile::kColumns;
         column += kWarp / kVecsPerPixel) {
      const SourceIndex w(p.columns, origin.column + column);
      const uint16_t *first = from.first + w.index * from.source.column + channel;
      CS_UNROLL
      for (int top = 0; top < HaloTile::kRows; top += kProducerWarps) {
        const SourceIndex h(p.rows, origin.row + top + warp);
        copy_async_or_zeros(to.address(top + warp, column, channel), first + h.index * from.source.row,
                            h.exists & w.exists & channel < from.channels);
      }
    }
  }

private:
  static_assert(HaloTile::kRows % kProducerWarps == 0);
  const int warp;
};

} // namespace convstep::mma
