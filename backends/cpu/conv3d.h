/* The parts of the CPU's conv3d driver: its plan, its packed weights, and the work on one tile. */
#ifndef CS_CPU_CONV3D_H
#define CS_CPU_CONV3D_H

#include "cpu.h"

/* A filter's points are its spatial taps, or the 16 values that Winograd's F(2x2, 3x3) makes of them. */
enum { CS_WINOGRAD_POINTS = 16 };

enum { CS_MAX_BLOCKS_AT_ONCE = 12 };

/* The plan of a step. `run` adds the two addresses at its end. */
typedef struct cs_conv3d_job {
  const cs_conv3d *p;
  const cs_simd *simd;
  const cs_microkernel *micro;
  int workers;
  bool winograd;
  int blocks, panels; /* of the input and of the output channels */
  int blocks_at_once; /* whose direct weights stay in L2 beside the frames */

  /* An item of work is one tile of one clip, for all its frames and for some panels. */
  int rows, columns, item_panels;
  int64_t row_tiles, column_tiles, panel_groups;

  /* A worker's scratch; all in words. */
  int line;              /* pixels from one row of a halo tile or of the sums to the next */
  int cells;             /* 2 x 2 outputs of a tile, rounded up for the microkernel */
  int64_t block_words;   /* one block of a halo tile, or of a Winograd point */
  int64_t point_words;   /* one Winograd point of a frame: [block][cell] */
  int64_t product_words; /* one Winograd point of a panel's products */
  int64_t frame_words, scratch_words;

  /* Direct: [panel][kt][block][point][square]. Winograd: [panel][point][kt][block][square]. */
  const uint32_t *weights;
  uint32_t *scratch;
} cs_conv3d_job;

typedef struct cs_item {
  cs_coord origin;
  int rows, columns; /* inside the frame */
  int first_panel, panels;
} cs_item;

/* Past the last item, the origin is past the last clip. */
static inline cs_item cs_item_at(const cs_conv3d_job *job, int64_t index) {
  const cs_coord at =
      cs_position_of(index / job->panel_groups, (cs_coord){0, 1, job->row_tiles, job->column_tiles});
  const cs_coord origin = {at.batch, 0, at.row * job->rows, at.column * job->columns};
  const int first_panel = (int)(index % job->panel_groups) * job->item_panels;
  return (cs_item){origin, (int)cs_min(job->rows, job->p->size.row - origin.row),
                   (int)cs_min(job->columns, job->p->size.column - origin.column), first_panel,
                   (int)cs_min(job->item_panels, job->panels - first_panel)};
}

/* The frames that each output frame reads. */
static inline int cs_time_taps(const cs_conv3d_job *job) { return job->p->weight.taps.frames; }

static inline const cs_microkernel *cs_microkernel_of(const cs_kernel *kernel) {
  const cs_cpu_kernel *detail = kernel->detail;
  return detail->microkernel ? detail->microkernel : detail->simd->fma;
}

/* AMX multiplies faster than the transformed frames can be moved. */
static inline bool cs_may_transform(const cs_microkernel *micro, convstep_math math) {
  return math == CONVSTEP_MATH_FAST && micro->macs_per_cycle <= 64;
}

static inline int cs_points(cs_taps taps, bool winograd) {
  return winograd ? CS_WINOGRAD_POINTS : cs_spatial_taps(taps);
}

static inline int cs_block_channels(const cs_microkernel *micro) {
  return CS_BLOCK_WORDS * micro->word_channels;
}

#define CS_PACKING_CYCLES 6.0 /* for a packed byte, with the page faults of a fresh workspace */

size_t cs_cpu_weight_bytes(const cs_microkernel *micro, const cs_weight *weight, bool winograd);

void cs_cpu_pack_weights(const convstep_context *context, const cs_kernel *kernel, const cs_weight *weight,
                         bool winograd, int workers, void *buffer);

/* Sets the job's scratch sizes from its tile. */
void cs_lay_out_scratch(cs_conv3d_job *job);

/* What to fetch while `panel` of `frame` is multiplied: its outputs, and its share of the frames that are
 * packed after the item's last panel. */
void cs_plan_prefetches(const cs_conv3d_job *job, const cs_item *item, const cs_item *next, int64_t frame,
                        int64_t panel, cs_prefetcher *prefetcher);

cs_task cs_convolve_tile;

#endif
