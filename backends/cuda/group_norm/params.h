/* GroupNorm on CUDA: two reads of x and one write, in three kernels. core/moments.h has the method.
 *
 *   measure    a block takes the moments of its part of x
 *   map        a block adds up one group's moments, and writes its channels' affine maps
 *   normalize  a block writes its part of y
 *
 * A run is as many pixels as are evenly spaced in x and y: a slab, a frame or a row. Parts are cut from runs.
 *
 * Where x and y are channels-last, a part has all channels of its pixels. A thread keeps to one vector of
 * channels, whose tallies or maps thus stay in its registers.
 *
 * Otherwise a part lies in one channel's plane. If its frames are contiguous, as in NCDHW of any width,
 * threads take the aligned vectors in the part. What is left, or else all of it, goes by element. */
#ifndef CS_CUDA_GROUP_NORM_PARAMS_H
#define CS_CUDA_GROUP_NORM_PARAMS_H

#include "../device.h"
#include "../divisor.h"
#include "moments.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A thread has CS_GROUP_NORM_LOADS vectors in flight, and takes at most CS_GROUP_NORM_STEPS in all. */
enum { CS_GROUP_NORM_THREADS = 256, CS_GROUP_NORM_LOADS = 4, CS_GROUP_NORM_STEPS = 32 };

/* A pixel of one sample, or a distance in pixels that is split in the same way. */
typedef struct cs_pixel_place {
  unsigned frame, row, column;
} cs_pixel_place;

/* A side of the frame. Unlike a cs_divisor, it divides numbers past 2^31. */
typedef struct cs_side {
  unsigned size;
  uint64_t reciprocal; /* (2^64 - 1) / size */
} cs_side;

typedef struct cs_group_norm_params {
  cs_group_norm problem;
  cs_statistics statistics;
  bool channels_last;
  bool has_vectors; /* if not, a run is a slab whatever its spacing */
  int blocks, threads;

  /* A block's index is split by the first three, and its slab by the fourth. */
  cs_divisor run_parts, slab_runs, channels, sample_slabs;
  int64_t run_pixels, x_step, y_step; /* the steps are from a pixel of a run to the next, in elements */
  int part_pixels, group_parts;

  cs_divisor step_pixels;                   /* from one of a thread's vectors to its next */
  cs_pixel_place vector_step, element_step; /* the same as a place, and that for single elements */
  cs_side height, width;
  cs_divisor group_channels, row_repeats, column_repeats;

  /* For channels-last alone. */
  cs_divisor lanes;     /* the vectors of a pixel */
  int team;             /* the threads that add up a group's tallies: a power of two within a warp */
  bool wide_modulation; /* scale and shift are channels-last too */
} cs_group_norm_params;

cudaError_t cs_launch_group_statistics(const cs_group_norm_params *params, cs_queue queue);
cudaError_t cs_launch_group_normalize(const cs_group_norm_params *params, cs_queue queue);

#ifdef __cplusplus
}
#endif
#endif
