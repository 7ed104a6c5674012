/* How the Hopper kernel's tiles are spread over the SMs. cs_schedule in config.h explains the result. */
#include <limits.h>
#include <math.h>

#include "plan.h"

enum { WEIGHTS_IN_L2 = 16 << 20, GROUP_BLOCKS = 12 };

/* What stream-K costs. */
static const double HANDOVER_CYCLES = 7000; /* writing one tile's partial sums and reading another's */
static const double OUT_OF_STEP = 1.04;     /* a factor: fewer halos are found in L2 */

static int largest_factor(int number, int64_t most) {
  for (int factor = (int)cs_min(most, number); factor > 1; factor--)
    if (number % factor == 0)
      return factor;
  return 1;
}

/* Stream-K takes the last part-filled round and the full one before it. Every cluster thus has at least a
 * tile's worth of K-steps, and no tile is split more than once. */
static void consider_stream_k(double tile_cycles, cs_hopper_config *k) {
  cs_schedule *s = &k->schedule;
  const int clusters = s->clusters.value, whole_rounds = s->tiles / clusters - 1;
  const int group_size = largest_factor(clusters, GROUP_BLOCKS / s->cluster_size),
            groups = clusters / group_size;
  const int units = (int)cs_ceil_div(s->tiles - whole_rounds * clusters, group_size);
  const double cycles = tile_cycles * (whole_rounds + OUT_OF_STEP * units / groups) + HANDOVER_CYCLES;
  if (cycles >= k->cycles)
    return;
  k->cycles = cycles;
  s->whole_rounds = whole_rounds;
  s->stream_k_units = units;
  s->group_size = cs_make_divisor(group_size);
  s->groups = cs_make_divisor(groups);
}

void cs_schedule_hopper(const cs_device *device, const cs_conv3d *p, cs_range frames, cs_hopper_config *k) {
  const cs_tile tile = k->tile;
  const int frame_count = frames.end - frames.begin;
  const int64_t rows = cs_ceil_div(p->size.row, tile.rows),
                columns = cs_ceil_div(p->size.column, tile.columns);
  const int64_t pixel_tiles = p->size.batch * rows * columns,
                frame_tiles = tile.pairs ? frame_count / 2 : frame_count;
  const int channel_tiles = (int)cs_ceil_div(p->out_channels, tile.channels);
  const int k_blocks = (int)cs_ceil_div(p->in_channels, CS_K_BLOCK);
  const int passes = !tile.pairs       ? p->weight.taps.frames
                     : frame_count % 2 ? CS_TRIPLE_PASSES
                                       : CS_PAIR_PASSES;
  k->cycles = INFINITY;
  if (pixel_tiles * frame_tiles * channel_tiles > INT_MAX / 2)
    return;

  /* Multicasting weights to a cluster of two gains a few percent: too little to pay for a dummy tile when the
   * pixel tiles are few and odd in number. The thin tile has next to no weights to share. */
  const int cluster_size =
      (pixel_tiles % 2 == 0 || pixel_tiles > 64) && tile.channels > CS_THIN_CHANNELS ? 2 : 1;
  const int tiles = (int)(cs_ceil_div(pixel_tiles, cluster_size) * frame_tiles * channel_tiles);
  const int clusters = (int)cs_min(tiles, device->processors / cluster_size);
  const int64_t tile_weight_bytes = tile.channels * p->in_channels * cs_count_taps(p->weight.taps) * 2;
  k->schedule = (cs_schedule){
      .cluster_size = cluster_size,
      .first_frame = frames.begin,
      .rotates_frames = clusters % frame_tiles == 0,
      .tiles = tiles,
      .whole_rounds = (int)cs_ceil_div(tiles, clusters),
      .clusters = cs_make_divisor(clusters),
      .group_size = cs_make_divisor(1),
      .groups = cs_make_divisor(clusters),
      .k_blocks = cs_make_divisor(k_blocks),
      .passes = cs_make_divisor(passes),
      .k_steps = cs_make_divisor((int64_t)k_blocks * passes),
      .channel_tiles = cs_make_divisor(channel_tiles),
      .frame_tiles = cs_make_divisor(frame_tiles),
      .row_tiles = cs_make_divisor(rows),
      .column_tiles = cs_make_divisor(columns),
      .pixel_tiles = cs_make_divisor(cs_ceil_div(pixel_tiles, cluster_size)),
      .band = cs_make_divisor(largest_factor(channel_tiles, WEIGHTS_IN_L2 / tile_weight_bytes))};
  const double tile_cycles = cs_hopper_tile_cycles(p, frames, k);
  k->cycles = tile_cycles * k->schedule.whole_rounds;
  consider_stream_k(tile_cycles, k);
}
