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
    return base + swizzled<CS_CHUNK_BYTES>((row * row_step + column * column_step) * CS_CHUNK_BYTES + group * 16);
  }
};

// The first of a chunk's channels at a pixel of a patch, or null where that pixel is zeros.
CS_DEVICE const uint16_t *find_pixel(const cs_conv3d &p, const cs_volume &source, const uint16_t *chunk,
                                     const Origin &origin, int patch_row, int patch_column) {
  const int row = origin.row - 1 + patch_row, column = origin.column - 1 + patch_column;
  const int h = min(max(row, 0), static_cast<int>(p.size.row) - 1);
  const int w = min(max(column, 0), static_cast<int>(p.size.column) - 1);
  return p.replicate_padding || (h == row && w == column) ? chunk + h * source.row + w * source.column : nullptr;
}

// Loads channels one element at a time, which takes any strides and any alignment. With a warp's lanes
// along W, the loads from planar tensors coalesce.
template <int Groups> struct Gathered {
  uint16_t elements[Groups * kGroup];

  CS_DEVICE void load(const uint16_t *pixel, int64_t stride, int channels) {
    const int present = pixel ? channels : 0;
    CS_UNROLL
    for (int i = 0; i < Groups * kGroup; i++) {
      elements[i] = i < present ? __ldg(pixel) : 0;
      // As plain C++ this becomes a table of 32 offsets, which the kernels have no registers for.
      asm("mad.lo.s64 %0, %1, 2, %0;" : "+l"(pixel) : "l"(stride));
    }
  }

  CS_DEVICE Quad group(int index) const {
    Quad quad;
    CS_UNROLL
    for (int i = 0; i < 4; i++)
      quad.word[i] = __byte_perm(elements[index * kGroup + 2 * i], elements[index * kGroup + 2 * i + 1], 0x5410);
    return quad;
  }
};

// The frame of cache_out that a tile writes from its patch of stream frame `t`, or -1. Several tiles load
// each patch: the first output frame to read it has the duty, and its channel tiles take turns by chunk.
CS_DEVICE int carry_frame(const cs_conv3d &p, const Origin &origin, int t, int chunk, int channel_tile,
                          int channel_tiles) {
  const bool duty = p.cache_out.data && t >= p.size.frame && origin.frame == max(t - 2, 0) &&
                    origin.batch < p.size.batch && chunk % channel_tiles == channel_tile;
  return duty ? t - static_cast<int>(p.size.frame) : -1;
}

// Copies the patch's own pixels to a frame of cache_out, or writes zeros in their place.
template <int Threads, int Rows, int Columns>
CS_DEVICE void save_carry(const cs_conv3d &p, cs_layout layout, const Patch<Rows, Columns> &patch,
                          const Origin &origin, int frame, int chunk, bool zeros, int thread) {
  const cs_volume &out = p.cache_out;
  uint16_t *corner = cs_at(&out, origin.batch, chunk * CS_CHUNK, frame, origin.row, origin.column);
  const int rows = static_cast<int>(p.size.row) - origin.row;
  const int columns = static_cast<int>(p.size.column) - origin.column;
  const int channels = static_cast<int>(p.in_channels) - chunk * CS_CHUNK;
  const bool whole_groups = layout == CS_CHANNELS_LAST;
#pragma unroll 2
  for (int i = thread; i < Rows * Columns * kGroups; i += Threads) {
    const int pixel = whole_groups ? i / kGroups : i % (Rows * Columns);
    const int group = whole_groups ? i % kGroups : i / (Rows * Columns);
    const int row = pixel / Columns, column = pixel % Columns, present = channels - group * kGroup;
    if (row >= rows || column >= columns || present <= 0)
      continue;
    const Quad quad = zeros ? Quad{} : load_shared(patch.address(row + 1, column + 1, group));
    uint16_t *to = corner + row * out.row + column * out.column + group * kGroup * out.channel;
    if (whole_groups) {
      *reinterpret_cast<Quad *>(to) = quad;
      continue;
    }
    CS_UNROLL
    for (int c = 0; c < kGroup; c++, to += out.channel)
      if (c < present)
        *to = static_cast<uint16_t>(quad.word[c / 2] >> c % 2 * 16);
  }
}

// A lone first frame leaves zeros in front of it in cache_out. No patch holds them, so they go with it.
CS_DEVICE bool carries_zeros(const cs_conv3d &p) { return p.size.frame == 1 && p.history[1].source == CS_ABSENT; }

} // namespace convstep
