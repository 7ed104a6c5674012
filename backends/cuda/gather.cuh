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
struct GatheredPixel {
  uint32_t elements[CS_K_BLOCK];

  // Channels from `channels` on are zeros, as are all of a null pixel's.
  CS_DEVICE void load(const uint16_t *pixel, int64_t stride, int channels) {
    if (pixel && channels >= CS_K_BLOCK) {
      CS_UNROLL
      for (int i = 0; i < CS_K_BLOCK; i++, advance(pixel, stride))
        elements[i] = load_element(pixel);
    } else {
      const int present = pixel ? channels : 0;
      CS_UNROLL
      for (int i = 0; i < CS_K_BLOCK; i++, advance(pixel, stride))
        elements[i] = i < present ? load_element(pixel) : 0;
    }
  }

  template <class HaloTile> CS_DEVICE void store(const HaloTile &to, int row, int column) const {
    CS_UNROLL
    for (int channel = 0; channel < CS_K_BLOCK; channel += kVecElements)
      store_shared(to.address(row, column, channel), join_halves(elements + channel, false));
  }
};

} // namespace convstep
