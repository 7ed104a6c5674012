/* How the staged kernel cuts a step into bands that fit the workspace, and whether it is worth running. */
#ifndef CS_STAGED_PLAN_H
#define CS_STAGED_PLAN_H

#include "params.h"

/* Transformed filters in a buffer: first the exponents of the whole weight, then `out_channels` rows of U. */
size_t cs_transformed_bytes(const cs_weight *weight, int out_channels);
cs_transformed_filters cs_transformed_filters_at(const cs_weight *weight, int out_channels, void *buffer);

static inline int cs_padded_channels(int64_t channels) {
  return (int)cs_round_up(channels, CS_GROUP_CHANNELS);
}

/* The outer loop is over bands of output channels, the inner over bands of tiles. A last band may be
 * smaller. */
typedef struct cs_staged_plan {
  int tile_rows, tile_columns, tiles; /* `tiles` counts those of the whole batch */
  int band_channels, band_tiles;
  bool loads_words, stores_words;
  /* Offsets in the workspace, which starts with the filters unless they came transformed. What must start as
   * zeros lies between `ranges` and `seams`. */
  size_t inputs, products, ranges, seam_counts, seams, bytes;
  double seconds, direct_seconds; /* by the cost model */
} cs_staged_plan;

/* Returns why the kernel cannot serve the step within `limit` bytes, or null. */
const char *cs_plan_staged(const cs_device *device, const cs_conv3d *p, size_t limit, cs_staged_plan *plan);

#endif
