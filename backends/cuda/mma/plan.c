/* The portable conv3d kernel's row: its choice of tile, and its parameters. */
#include <limits.h>

#include "../conv3d.h"

#define AS_CHANNELS(channels) channels,
#define AS_NAME(channels) "mma:" #channels,
static const int tile_channels[] = {CS_MMA_TILES(AS_CHANNELS)};
static const char *const names[] = {CS_MMA_TILES(AS_NAME) NULL};

/* Loading a patch takes about as long as multiplying it by this many more channels would. */
enum { PATCH_COST = 24 };

static const char *variant_name(int index) { return names[index]; }

static int64_t count_blocks(const cs_conv3d *p, int channels) {
  return p->size.batch * p->size.frame * cs_ceil_div(p->size.row, CS_MMA_TILE_SIDE) *
         cs_ceil_div(p->size.column, CS_MMA_TILE_SIDE) * cs_ceil_div(p->out_channels, channels);
}

static int64_t cost(const cs_device *device, const cs_conv3d *p, int channels) {
  return cs_ceil_div(count_blocks(p, channels), device->processors) * (channels + PATCH_COST);
}

static const char *plan(const convstep_context *context, const cs_kernel *kernel, const cs_problem *problem,
                        cs_plan *plan) {
  const cs_conv3d *p = &problem->conv3d;
  if (cs_why_unsupported(p))
    return cs_why_unsupported(p);
  if (plan->variant < 0) {
    plan->variant = 0;
    for (int i = 1; i < CS_COUNT(tile_channels); i++)
      if (cost(context->state, p, tile_channels[i]) < cost(context->state, p, tile_channels[plan->variant]))
        plan->variant = i;
  }
  plan->workspace_bytes = cs_filters_bytes(&p->weight, CS_DIRECT_SETS);
  return count_blocks(p, tile_channels[plan->variant]) > INT_MAX ? "y has more than 2^31 tiles" : NULL;
}

static cs_layout source_layout(const cs_conv3d *p) {
  const cs_layout layout = cs_whole_layout_of(&p->sources[CS_X], p->in_channels, p->size);
  const cs_coord cached = cs_source_size(p, CS_CACHE);
  return cached.frame == 0 || cs_whole_layout_of(&p->sources[CS_CACHE], p->in_channels, cached) == layout
             ? layout
             : CS_STRIDED;
}

static convstep_status run(const convstep_context *context, const cs_kernel *kernel,
                           const cs_problem *problem, const cs_plan *plan) {
  const cs_conv3d *p = &problem->conv3d;
  const int channels = tile_channels[plan->variant];
  cs_mma_params params = {.conv = *p,
                          .source_layout = source_layout(p),
                          .y_layout = cs_whole_layout_of(&p->y, p->out_channels, p->size),
                          .carry_layout = cs_carry_layout(p),
                          .tile_channels = channels,
                          .channel_tiles = (int)cs_ceil_div(p->out_channels, channels),
                          .row_tiles = (int)cs_ceil_div(p->size.row, CS_MMA_TILE_SIDE),
                          .column_tiles = (int)cs_ceil_div(p->size.column, CS_MMA_TILE_SIDE),
                          .blocks = (int)count_blocks(p, channels)};

  cs_visit visit;
  CS_TRY(cs_cuda_enter(context, problem->stream, &visit));
  cudaError_t error = cs_prepare_filters(&p->weight, CS_DIRECT_SETS, problem->workspace, NULL, 0, visit.queue,
                                         &params.filters);
  if (error == cudaSuccess)
    error = cs_launch_mma(&params, visit.queue);
  return cs_cuda_leave(&visit, "conv3d", error);
}

const cs_kernel cs_cuda_conv3d_mma = {.name = "mma",
                                      .operation = CONVSTEP_CONV3D,
                                      .plan = plan,
                                      .run = run,
                                      .variant_name = variant_name,
                                      .packing = &cs_cuda_packing};
