// Writing cache_out. The direct kernels have its pixels in shared memory anyway, so they copy them from there
// and read no input twice. Every pixel is loaded by several tiles, and exactly one of them writes it.
#pragma once

#include "divisor.h"
#include "window.cuh"

namespace convstep {

// The frame of cache_out to which the tile at `origin` writes a K-block of stream frame `t`, or a negative
// number. The first output frame that reads frame t has that duty. Its channel tiles all load the same
// pixels, and take turns by K-block.
template <int TileChannels>
CS_DEVICE int carry_frame(const cs_conv3d &p, const Origin &origin, int t, int k_block,
                          const cs_divisor &channel_tiles) {
  const bool has_turn = cs_split_off(&k_block, channel_tiles) * TileChannels == origin.channel;
  const bool has_duty =
      p.cache_out.data && origin.frame == max(t - CS_CARRY_FRAMES, 0) && origin.batch < p.size.batch;
  return has_turn && has_duty ? t - static_cast<int>(p.size.frame) : -1;
}

// A tile's share of cache_out, at its first frame and channel.
template <class HaloTile> CS_DEVICE Window carry_window(const cs_conv3d &p, const Origin &tile) {
  const cs_range rows = cs_carried_range(p.rows, tile.row, HaloTile::kRows - CS_HALO),
                 columns = cs_carried_range(p.columns, tile.column, HaloTile::kColumns - CS_HALO);
  const int top = tile.row - cs_leading_padding(p.rows), left = tile.column - cs_leading_padding(p.columns);
  return {&p.cache_out,
          cs_at(&p.cache_out, tile.batch, 0, 0, rows.begin, columns.begin),
          {rows.begin - top, rows.end - top},
          {columns.begin - left, columns.end - left},
          static_cast<int>(p.in_channels),
          false};
}

// `to` is the tile's carry_window(), moved to the frame and the channels in `from`.
template <int Threads, class Bits = uint16_t, class Source>
CS_DEVICE void write_carry(const cs_conv3d &p, cs_layout layout, const Source &from, const Window &to,
                           int thread) {
  // If the stream has only one frame so far, cache_out's first is absent. No tile loads that frame, so its
  // zeros are written along with the second.
  if (static_cast<int>(p.size.frame) < p.absent_frames) {
    Window absent = to.moved(-1, 0);
    absent.zeros = true;
    store_window<Threads, Bits>(from, absent, layout, thread);
    __syncwarp();
  }
  store_window<Threads, Bits>(from, to, layout, thread);
  __syncwarp();
}

} // namespace convstep
