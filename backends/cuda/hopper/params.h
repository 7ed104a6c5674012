/* The Hopper conv3d kernel's tiles and parameters: the contract between its host and its device code. */
#ifndef CS_HOPPER_PARAMS_H
#define CS_HOPPER_PARAMS_H

#include "../conv3d.h"

#ifdef __CUDACC__
#define CS_CONSTEXPR __host__ __device__ constexpr
#else
#define CS_CONSTEXPR static inline
#endif

/* TILE(channels, rows, columns) of the output that a block makes at once. */
#define CS_DIRECT_TILES(TILE)                                                                                \
  TILE(128, 8, 32)                                                                                           \
  TILE(128, 8, 26)                                                                                           \
  TILE(128, 8, 24)                                                                                           \
  TILE(128, 8, 20)                                                                                           \
  TILE(128, 8, 14)                                                                                           \
  TILE(64, 16, 32)                                                                                           \
  TILE(192, 8, 32)                                                                                           \
  TILE(160, 8, 32)                                                                                           \
  TILE(112, 16, 24)                                                                                          \
  TILE(112, 8, 32)                                                                                           \
  TILE(96, 16, 32)                                                                                           \
  TILE(80, 16, 32)                                                                                           \
  TILE(48, 16, 32)                                                                                           \
  TILE(16, 16, 32)

/* For Winograd's pairs of frames, which leave room for 128 sums a thread. */
#define CS_PAIR_TILES(TILE) TILE(128, 8, 32) TILE(128, 8, 26) TILE(112, 8, 32) TILE(96, 8, 32)

enum {
  CS_MATH_WARPS = 8,
  CS_GATHERING_WARPS = 3,
  CS_SLOT_ALIGNMENT = 512,
  CS_BARRIER_BYTES = 1024,
  CS_MAX_RING_DEPTH = 8,
  CS_WORK_BYTES = 32,
  CS_DIRECT_PASSES = 3,
  CS_PAIR_PASSES = 4,
  CS_TRIPLE_PASSES = 7,

  CS_BOX_CHANNELS = CS_CHUNK / 2,
  CS_THIN_CHANNELS = 16, /* layers this thin, and only they, run on the tile of as many channels */
  CS_PARKED_WORDS = 192
};

typedef struct cs_tile {
  int channels, rows, columns;
  bool pairs;
  /* wgmma's first operand has 64 rows, and its second up to 256. The wider the instruction, the less power
   * it takes, so pixels go second wherever the channels make whole 64s. A patch then lies column by
   * column, since the 8-pixel groups of one operand must be evenly spaced. */
  bool weights_first;
  /* The part of one of the two warpgroups, which has 8 rows. */
  int group_channels, group_columns;
  /* A warp sends its outputs off in pieces, through a few buffers of its own. */
  int pieces, piece_bytes, buffers;
} cs_tile;

CS_CONSTEXPR cs_tile cs_make_tile(int channels, int rows, int columns, bool pairs) {
  const bool weights_first = channels == 64 || channels == 128;
  const int group_channels = weights_first ? 64 : channels;
  const int group_columns = weights_first || rows == 16 ? columns : columns / 2;
  /* Where shared memory allows, the whole tile is staged, and no warp waits for its stores. */
  const int warp_bytes = channels == 128 && !pairs ? 8192 : 4096;
  const int part_bytes = group_channels * 8 * ((group_columns + 7) / 8 * 8) * 2 / 4; /* of one warp */
  const int pieces = !weights_first  ? channels / (channels % 32 ? 16 : 32)
                     : columns == 32 ? part_bytes / warp_bytes
                                     : 1;
  const int piece_bytes = part_bytes / pieces;
  const int room = warp_bytes > piece_bytes ? warp_bytes / piece_bytes : 1;
  const cs_tile tile = {channels,       rows,          columns, pairs,       weights_first,
                        group_channels, group_columns, pieces,  piece_bytes, room < pieces ? room : pieces};
  return tile;
}

typedef struct cs_extent {
  int channels, rows, columns;
} cs_extent;

/* The copy engine takes its time by the line, so a warp's 16 channels by 8 rows are cut between lines. */
CS_CONSTEXPR cs_extent cs_piece_extent(cs_tile tile, bool planar) {
  const cs_extent pixels_first = {tile.channels / tile.pieces, 2, tile.group_columns};
  const cs_extent by_channels = {16 / tile.pieces, 8, tile.columns};
  const cs_extent by_columns = {16, 8, tile.columns / tile.pieces};
  return !tile.weights_first ? pixels_first : planar ? by_channels : by_columns;
}

/* Planar boxes and pieces need tiles that start on multiples of 16 bytes. */
CS_CONSTEXPR bool cs_takes_planar(cs_tile tile) { return tile.columns % 8 == 0; }

/* How pixels get into patches. */
typedef enum cs_loader {
  CS_LOAD_IN_PLACE, /* all channels-last: the copy engine writes the patch itself */
  CS_LOAD_BOXES,    /* it fetches 16 channels as they lie, and two warps turn, copy or combine them */
  CS_LOAD_GATHER    /* it cannot describe a source: three warps load element by element */
} cs_loader;

/* A planar box's lines have a margin on each side, since they must start on a multiple of 16 bytes. Whole
 * sectors of 32 bytes come quicker, but would cost the two largest tiles their third slot of weights. */
CS_CONSTEXPR bool cs_fetches_sectors(cs_tile tile) {
  const bool is_largest = tile.pairs ? tile.channels == 128 : tile.channels == 96;
  return tile.columns == 32 && !is_largest;
}

CS_CONSTEXPR int cs_box_margin(cs_tile tile) { return cs_fetches_sectors(tile) ? 16 : 8; }

/* Eight lines must share no bank: they have 128 swizzled bytes, or an odd number of 16-byte pieces. */
CS_CONSTEXPR int cs_box_columns(cs_tile tile) {
  const int columns = tile.columns + 2 * cs_box_margin(tile);
  return cs_fetches_sectors(tile) ? columns : columns | 8;
}

/* Direct tiles use channels-last boxes only beside planar ones, whose patches have a spare row. */
CS_CONSTEXPR int cs_box_pixels(cs_tile tile, bool planar) {
  return planar ? (tile.rows + 2) * cs_box_columns(tile)
                : (tile.rows + 2 + (tile.weights_first && !tile.pairs)) * (tile.columns + 2);
}

/* Division by multiplying: n / value = (n + the high word of n * multiplier) >> shift, for n < 2^31. */
typedef struct cs_divisor {
  int value;
  uint32_t multiplier, shift;
} cs_divisor;

/* Slots in shared memory. */
typedef struct cs_ring {
  int offset, slot_bytes, depth;
} cs_ring;

/* A tensor that the epilogue reads or writes. */
typedef struct cs_port {
  CUtensorMap map;
  bool mapped; /* else the warp moves its pieces element by element */
  bool planar; /* how a piece lies in shared memory */
} cs_port;

/* Clusters take tiles in turn, `whole_rounds` times. What is left they share out evenly by steps, so the
 * last round is never part-filled: a cluster starts a tile, parks its sums, and another resumes. The order
 * of summation stays the same, and so do the bits. They do so in gangs, on neighbouring tiles and in step,
 * because a halo that is not still in L2 costs a whole cache line of DRAM traffic. */
typedef struct cs_schedule {
  int cluster_size, first_frame;
  bool rotates_frames;
  int tiles, whole_rounds, gang_rounds; /* in the last, one gang's worth of tiles counts as a round */
  cs_divisor clusters, gang_size, gangs;
  cs_divisor chunks, passes, steps; /* of the longest tile; a step is one chunk of one pass */
  cs_divisor channel_tiles, frame_tiles, row_tiles, column_tiles;
  cs_divisor pixel_tiles; /* in clusters */
  cs_divisor band;        /* channel tiles that are worked on together: their weights fit in L2 */
} cs_schedule;

typedef struct cs_hopper_params {
  CUtensorMap source_maps[2], weight_map;
  cs_port residual, y;
  cs_conv3d conv;
  cs_schedule schedule;
  int weight_rows; /* output channels in a row of the weight map */
  cs_loader loader;
  cs_layout source_layouts[2], carry_layout;
  int line_pixels; /* from one column of a patch to the next if weights go first, else from row to row */
  cs_ring agenda, weights, boxes, patches;
  int shared_bytes;
  bool follows_preparation; /* which has waited for the inputs already */
  unsigned *flags;          /* [block][math warp]: its sums are parked */
  void *parked;             /* [block][math warp][CS_PARKED_WORDS / 4][lane] of 16 bytes */
} cs_hopper_params;

#ifdef __cplusplus
extern "C" {
#endif
cudaError_t cs_launch_hopper_bf16(const cs_tile *tile, const cs_hopper_params *params, cs_queue queue);
cudaError_t cs_launch_hopper_f16(const cs_tile *tile, const cs_hopper_params *params, cs_queue queue);
cudaError_t cs_launch_hopper_pairs(const cs_tile *tile, const cs_hopper_params *params, cs_queue queue);
#ifdef __cplusplus
}
#endif

#endif
