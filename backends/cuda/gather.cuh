// Loading pixels one element at a time, which takes any strides and any alignment.
#pragma once

#include "halo_tile.cuh"

namespace convstep {

// The row or column of a source that lies at a padded position. Where the padding is zeros, `exists` is
// false.
struct SourceIndex {
  int index;
  bool exists;

  CS_DEVICE SourceIndex(cs_axis axis, int padded)
      : index(cs_source_index(axis, padded)), exists(index >= 0) {}
};

// Where a pixel of a halo tile lies in a source, or null if it is zeros. `frame` points to the K-block's
// first channel at the frame's first pixel.
CS_DEVICE const uint16_t *find_pixel(const cs_conv3d &p, const cs_volume &source, const uint16_t *frame,
                                     const Origin &origin, int row, int column) {
  const SourceIndex h(p.rows, origin.row + row), w(p.columns, origin.column + column);
  const uint16_t *pixel = frame + h.index * source.row + w.index * source.column;
  return h.exists & w.exists ? pixel : nullptr;
}

// The low or the high halves of eight words.
CS_DEVICE Vec128 join_halves(const uint32_t *words, bool high) {
  Vec128 vec;
  CS_UNROLL
  for (int i = 0; i < 4; i++)
    vec.word[i] = __byte_perm(words[2 * i], words[2 * i + 1], high ? 0x7632 : 0x5410);
  return vec;
}

// One pixel's K-block, an element to a register, so that all its loads are in flight at once. With a warp's
// lanes along W, the loads from an NCDHW tensor coalesce.
template <class Bits> struct GatheredPixel {
  static constexpr int kHalves = sizeof(Bits) / 2; // of an element: see cs_in_halves()
  uint32_t elements[CS_K_BLOCK / kHalves];

  // Channels from `channels` on are zeros, as are all of a null pixel's.
  CS_DEVICE void load(const uint16_t *pixel, int64_t stride, int channels) {
    const auto next = [&] { return kHalves == 1 ? load_element(pixel) : load_word(pixel); };
    if (pixel && channels >= CS_K_BLOCK) {
      CS_UNROLL
      for (int i = 0; i < CS_COUNT(elements); i++, advance(pixel, kHalves * stride))
        elements[i] = next();
    } else {
      const int present = pixel ? channels : 0;
      CS_UNROLL
      for (int i = 0; i < CS_COUNT(elements); i++, advance(pixel, kHalves * stride))
        elements[i] = kHalves * i < present ? next() : 0;
    }
  }

  template <class HaloTile> CS_DEVICE void store(const HaloTile &to, int row, int column) const {
    CS_UNROLL
    for (int channel = 0; channel < CS_K_BLOCK; channel += kVecElements) {
      const uint32_t *from = elements + channel / kHalves;
      store_shared(to.address(row, column, channel),
                   kHalves == 1 ? join_halves(from, false) : Vec128{{from[0], from[1], from[2], from[3]}});
    }
  }
};

} // namespace convstep
