/* What the two CUDA conv3d kernels share on the host: how they see weights and tensors. */
#ifndef CS_CUDA_CONV3D_H
#define CS_CUDA_CONV3D_H

#include "device.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Both kernels walk the input channels in chunks, whose 64 bytes are one row in shared memory. */
enum { CS_CHUNK = 32, CS_CHUNK_BYTES = 64 };

/* Weights whose chunks are contiguous and aligned; strides in elements. Channels-last ones mostly qualify as
 * they are. Packed ones are [set][chunk][tap][Cout][32], padded with zeros, and already swizzled as shared
 * memory wants them, in groups of eight output channels: so they can be fetched in whole cache lines. */
enum { CS_SWIZZLE_ROWS = 8 };

typedef struct cs_filters {
  uint16_t *data;
  int64_t out_channel, tap, chunk, set;
  bool swizzled;
} cs_filters;

/* A set is one 3 x 3 filter: the time taps g0, g1 and g2, then for fast math (g0 + g1 + g2) / 2 and
 * (g0 - g1 + g2) / 2. */
enum { CS_DIRECT_SETS = 3, CS_SUM_SET = 3, CS_ALTERNATING_SET = 4, CS_FAST_SETS = 5 };

extern const cs_packing cs_cuda_packing;

/* The workspace that the first `sets` of the weight need: none if they can be read where they lie. */
size_t cs_filters_bytes(const cs_weight *weight, int sets);

/* What precedes a convolution: packing, and clearing the flags by which its blocks signal each other. */
typedef struct cs_preparation {
  cs_weight weight;
  cs_filters packed;
  int sets; /* 0: nothing to pack */
  int flag_count;
  unsigned *flags;
} cs_preparation;

cudaError_t cs_launch_preparation(const cs_preparation *preparation, cs_queue queue);

/* Packs into `workspace` if cs_filters_bytes() says so, and clears the flags. */
cudaError_t cs_prepare_filters(const cs_weight *weight, int sets, void *workspace, unsigned *flags,
                               int flag_count, cs_queue queue, cs_filters *filters);

/* Which dimension is contiguous, if all others and the address are multiples of 16 bytes. */
typedef enum cs_layout { CS_STRIDED, CS_PLANAR, CS_CHANNELS_LAST } cs_layout;

cs_layout cs_layout_of(const cs_volume *volume, int64_t channels, cs_coord size);

/* The same, but strided unless the contiguous dimension also ends on a multiple of 16 bytes. */
cs_layout cs_whole_layout_of(const cs_volume *volume, int64_t channels, cs_coord size);

static inline cs_coord cs_source_size(const cs_conv3d *p, int source) {
  const cs_coord size = {p->size.batch, source == CS_X ? p->size.frame : p->cached_frames, p->size.row,
                         p->size.column};
  return size;
}

static inline const char *cs_why_unsupported(const cs_conv3d *p) {
  const bool serves = p->rows.padding == p->columns.padding && p->rows.padding <= CONVSTEP_FILL_REPLICATE &&
                      p->weight.taps.frames == CS_MAX_TIME_TAPS;
  return serves ? NULL : "it takes 3 x 3 x 3 filters with zeros or replicate padding only";
}

static inline cs_layout cs_carry_layout(const cs_conv3d *p) {
  const cs_coord size = {p->size.batch, 2, p->size.row, p->size.column};
  return cs_whole_layout_of(&p->cache_out, p->in_channels, size);
}

/* The portable kernel: a block makes 16 x 16 pixels of `tile_channels` channels. */
#define CS_MMA_TILES(TILE) TILE(64) TILE(48) TILE(16)
enum { CS_MMA_TILE_SIDE = 16 };

typedef struct cs_mma_params {
  cs_conv3d conv;
  cs_filters filters;
  cs_layout source_layout; /* of both x and cache */
  cs_layout y_layout, carry_layout;
  int tile_channels, channel_tiles, row_tiles, column_tiles, blocks;
} cs_mma_params;

cudaError_t cs_launch_mma(const cs_mma_params *params, cs_queue queue);

#ifdef __cplusplus
}
#endif
#endif
