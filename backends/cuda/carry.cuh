// Writing cache_out. The direct kernels have its pixels in shared memory anyway, so they copy them from there
// and read no input twice. Every pixel is loaded by several tiles, and exactly one of them writes it.
#pragma once

#include "divisor.h"
#include "window.cuh"

namespace convstep {

// The frame of cache_out to which the tile at `origin` writes a K-block of stream frame `t`, or a negative
// number. The first output frame that reads frame t has that duty. Among its channel tiles, which all load
// the same pixels, the duty goes round by K-block.
template <int TileChannels>
CS_DEVICE int carry_frame(const cs_conv3d &p, const Origin &origin, int t, int k_block,
                          const cs_divisor &channel_tiles) {
  const bool has_turn = cs_split_off(&k_block, channel_tiles) * TileChannels == origin.channel;
  const bool has_duty =
      p.cache_out.data && origin.frame == max(t - CS_CARRY_FRAMES, 0) && origin.batch < p.size.batch;
  return has_turn && has_duty ? t - static_cast<int>(p.size.frame) : -1;
}

// Copies a tile's share of `from` (see window.cuh) to cache_out. `at` has the tile's batch, row and column,
// the frame of cache_out, and the first input channel in `from`.
template <int Threads, class Source>
CS_DEVICE void write_carry(const cs_conv3d &p, cs_layout layout, const Source &from, const Origin &at,
                           int thread) {
  const cs_range rows = cs_carried_range(p.rows, at.row, Source::kRows - CS_HALO),
                 columns = cs_carried_range(p.columns, at.column, Source::kColumns - CS_HALO);
  const int top = at.row - cs_leading_padding(p.rows), left = at.column - cs_leading_padding(p.columns);
  const auto write = [&](int frame, bool zeros) {
    const Window window = {p.cache_out,
                           cs_at(&p.cache_out, at.batch, at.channel, frame, rows.begin, columns.begin),
                           {rows.begin - top, rows.end - top},
                           {columns.begin - left, columns.end - left},
                           static_cast<int>(p.in_channels) - at.channel,
                           zeros};
    store_window<Threads>(from, window, layout, thread);
    __syncwarp();
  };
  // A lone first frame has an absent one in front of it in cache_out. No tile loads that, so it goes along.
  if (p.size.frame < p.absent_frames)
    write(0, true);
  write(at.frame, false);
}

} // namespace convstep
