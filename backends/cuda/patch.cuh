// A patch is what both conv3d kernels multiply: a tile's pixels with their one-pixel halo, for one frame and
// one chunk of channels, in shared memory. Each pixel is a swizzled 64-byte row, so a spatial tap is only
// another start address.
#pragma once

#include "conv3d.h"
#include "ptx.cuh"

namespace convstep {

constexpr int kGroup = 8;                  // channels in 16 bytes
constexpr int kGroups = CS_CHUNK / kGroup; // of a pixel

// The first output of a tile.
struct Origin {
  int batch, frame, row, column, channel;
};

// Rows and columns count from the halo's corner. Steps are in pixels.
template <int Rows, int Columns> struct Patch {
  static constexpr int kRows = Rows + 2, kColumns = Columns + 2, kPixels = kRows * kColumns;
  uint32_t base; // a multiple of 512
  int row_step, column_step;

  CS_DEVICE uint32_t address(int row, int column, int group) const {
    return base +
           swizzled<CS_CHUNK_BYTES>((row * row_step + column * column_step) * CS_CHUNK_BYTES + group * 16);
  }
};

// The nearest row or column inside the frame, and whether it stands for the one asked for or zeros do.
struct Nearest {
  int index;
  bool counts;

  CS_DEVICE Nearest(const cs_conv3d &p, int wanted, int size)
      : index(min(max(wanted, 0), size - 1)), counts(cs_copies_border(p.rows) | index == wanted) {}
};

// The first of a chunk's channels at a pixel of a patch, or null where that pixel is zeros.
CS_DEVICE const uint16_t *find_pixel(const cs_conv3d &p, const cs_volume &source, const uint16_t *chunk,
                                     const Origin &origin, int patch_row, int patch_column) {
  const Nearest h(p, origin.row - 1 + patch_row, p.size.row),
      w(p, origin.column - 1 + patch_column, p.size.column);
  const uint16_t *nearest = chunk + h.index * source.row + w.index * source.column;
  return h.counts & w.counts ? nearest : nullptr;
}

// As plain C++, a run of these becomes a table of offsets, for which there are no registers.
template <class T> CS_DEVICE void advance(T *&pointer, int64_t elements) {
  asm("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(elements * 2));
}

// The low or the high halves of eight words.
CS_DEVICE Vec128 join_halves(const uint32_t *words, bool high) {
  Vec128 quad;
  CS_UNROLL
  for (int i = 0; i < 4; i++)
    quad.word[i] = __byte_perm(words[2 * i], words[2 * i + 1], high ? 0x7632 : 0x5410);
  return quad;
}

// A pixel's chunk, loaded one element at a time, which takes any strides and any alignment. With a warp's
// lanes along W, the loads from planar tensors coalesce.
struct Gathered {
  uint32_t elements[CS_CHUNK];

  CS_DEVICE void load(const uint16_t *pixel, int64_t stride, int channels) {
    if (pixel && channels >= CS_CHUNK) {
      CS_UNROLL
      for (int i = 0; i < CS_CHUNK; i++, advance(pixel, stride))
        elements[i] = load_element(pixel);
    } else {
      const int present = pixel ? channels : 0;
      CS_UNROLL
      for (int i = 0; i < CS_CHUNK; i++, advance(pixel, stride))
        elements[i] = i < present ? load_element(pixel) : 0;
    }
  }

  CS_DEVICE Vec128 group(int g) const { return join_halves(elements + g * kGroup, false); }
};

// The frame of cache_out that a tile writes from its patches of stream frame `t`, or a negative number.
// Several output frames read that frame, and the first of them has the duty.
CS_DEVICE int carry_frame(const cs_conv3d &p, const Origin &origin, int t) {
  const bool duty = p.cache_out.data && origin.frame == max(t - 2, 0) && origin.batch < p.size.batch;
  return duty ? t - static_cast<int>(p.size.frame) : -1;
}

// Copies the patch's own pixels to `out`, from `origin` on, or writes zeros in their place. Each thread walks
// down a column with eight channels.
template <int Threads, class Patch>
CS_DEVICE void save_patch(const cs_conv3d &p, const cs_volume &out, cs_layout layout, int all_channels,
                          const Patch &patch, const Origin &origin, bool zeros, int thread) {
  constexpr int kBatch = 4, kRows = Patch::kRows - 2, kColumns = Patch::kColumns - 2;
  uint16_t *corner = cs_at(&out, origin.batch, origin.channel, origin.frame, origin.row, origin.column);
  const int rows = min(static_cast<int>(p.size.row) - origin.row, kRows);
  const bool whole_groups = layout == CS_CHANNELS_LAST;
#pragma unroll 1
  for (int i = thread; i < kColumns * kGroups; i += Threads) {
    const int column = whole_groups ? i / kGroups : i % kColumns,
              group = whole_groups ? i % kGroups : i / kColumns;
    const int channels = all_channels - origin.channel - group * kGroup;
    if (origin.column + column >= static_cast<int>(p.size.column) || channels <= 0)
      continue;
    uint16_t *to = corner + column * out.column + group * kGroup * out.channel;
    if (whole_groups) {
#pragma unroll 1
      for (int top = 0; top < rows; top += kBatch) {
        Vec128 quads[kBatch];
        CS_UNROLL
        for (int row = 0; row < kBatch; row++)
          quads[row] = zeros ? Vec128{} : load_shared(patch.address(top + row + 1, column + 1, group));
        CS_UNROLL
        for (int row = 0; row < kBatch; row++, to += out.row)
          if (top + row < rows)
            store_past_caches(to, quads[row]);
      }
      continue;
    }
#pragma unroll 1
    for (int row = 0; row < rows; row++, to += out.row) {
      const Vec128 quad = zeros ? Vec128{} : load_shared(patch.address(row + 1, column + 1, group));
      uint16_t *element = to;
      CS_UNROLL
      for (int c = 0; c < kGroup; c++, advance(element, out.channel))
        if (c < channels)
          __stwb(element, static_cast<uint16_t>(quad.word[c / 2] >> c % 2 * 16));
    }
  }
}

// A lone first frame leaves zeros in front of it in cache_out. No patch holds them, so they go with it.
CS_DEVICE bool carries_zeros(const cs_conv3d &p) {
  return p.size.frame == 1 && p.history[1].source == CS_ABSENT;
}

} // namespace convstep
