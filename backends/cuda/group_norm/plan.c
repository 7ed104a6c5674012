/* The CUDA group_norm_silu kernel's row. */
#include <limits.h>

#include "../norms.h"
#include "params.h"

static cs_pixel_place split(int pixels, cs_coord size) {
  const int64_t rows = pixels / size.column;
  return (cs_pixel_place){(unsigned)(rows / size.row), (unsigned)(rows % size.row),
                          (unsigned)(pixels % size.column)};
}

static cs_side side_of(int64_t size) { return (cs_side){(unsigned)size, UINT64_MAX / (uint64_t)size}; }

/* A longer part spends less on its start and its end, but each SM should get several. */
static int steps_for(const cs_norm *n, const cs_device *device) {
  enum { BLOCKS_PER_SM = 8 };
  const int64_t vectors = cs_count_pixels(n->size) * n->channels / cs_vector_elements(n->dtype);
  const int64_t steps = vectors / ((int64_t)CS_GROUP_NORM_THREADS * BLOCKS_PER_SM * device->processors);
  return (int)cs_clamp(cs_round_up(steps, CS_GROUP_NORM_LOADS), CS_GROUP_NORM_LOADS, CS_GROUP_NORM_STEPS);
}

/* Each returns the pixels that a block takes in one step. */
static int plan_channels_last(cs_group_norm_params *k) {
  const cs_group_norm *p = &k->problem;
  const int lanes = (int)p->norm.channels / cs_vector_elements(p->norm.dtype),
            pixels = CS_GROUP_NORM_THREADS / lanes;
  k->has_vectors = true;
  k->threads = (int)cs_round_up(lanes * pixels, 32);
  k->lanes = cs_make_divisor(lanes);
  for (k->team = 32; k->team > 1 && k->team * p->groups > k->threads;)
    k->team /= 2;
  k->wide_modulation =
      cs_has_channel_vectors(&p->scale, &p->norm) && cs_has_channel_vectors(&p->shift, &p->norm);
  return pixels;
}

static int plan_planes(cs_group_norm_params *k) {
  const cs_norm *n = &k->problem.norm;
  k->has_vectors = k->x_step == 1 && k->y_step == 1 && k->run_pixels >= n->size.row * n->size.column;
  k->threads = CS_GROUP_NORM_THREADS;
  if (!k->has_vectors)
    k->run_pixels = k->problem.slab_pixels;
  return CS_GROUP_NORM_THREADS * cs_vector_elements(n->dtype);
}

static const char *plan(const convstep_context *context, const cs_kernel *kernel, const cs_problem *problem,
                        cs_plan *plan) {
  const cs_group_norm *p = &problem->group_norm;
  const cs_norm *n = &p->norm;
  const cs_spacing x = cs_spacing_of(&n->x, n->size), y = cs_spacing_of(&n->y, n->size);
  cs_group_norm_params k = {.problem = *p,
                            .channels_last =
                                cs_has_channel_vectors(&n->x, n) && cs_has_channel_vectors(&n->y, n) &&
                                n->channels <= CS_GROUP_NORM_THREADS * cs_vector_elements(n->dtype),
                            .run_pixels = cs_min(cs_min(x.pixels, y.pixels), p->slab_pixels),
                            .x_step = x.step,
                            .y_step = y.step,
                            .element_step = split(CS_GROUP_NORM_THREADS, n->size),
                            .height = side_of(n->size.row),
                            .width = side_of(n->size.column),
                            .group_channels = cs_make_divisor(p->group_channels),
                            .row_repeats = cs_make_divisor(p->row_repeats),
                            .column_repeats = cs_make_divisor(p->column_repeats)};
  const int step_pixels = k.channels_last ? plan_channels_last(&k) : plan_planes(&k);
  k.step_pixels = cs_make_divisor(step_pixels);
  k.vector_step = split(step_pixels, n->size);
  k.part_pixels = step_pixels * steps_for(n, context->state);

  const int64_t runs = p->slab_pixels / k.run_pixels, run_parts = cs_ceil_div(k.run_pixels, k.part_pixels);
  const int64_t planes = k.channels_last ? 1 : n->channels, blocks = p->slabs * planes * runs * run_parts;
  if (cs_max(blocks, p->slabs * p->groups) > INT_MAX)
    return "it needs more than 2^31 blocks";
  k.blocks = (int)blocks;
  k.run_parts = cs_make_divisor(run_parts);
  k.slab_runs = cs_make_divisor(runs);
  k.channels = cs_make_divisor(planes);
  k.sample_slabs = cs_make_divisor(n->size.frame / p->slab_frames);
  k.group_parts = (int)(runs * run_parts * (k.channels_last ? 1 : p->group_channels));
  plan->workspace_bytes = cs_statistics_bytes(p, k.group_parts);
  CS_SAVE_PLAN(plan, k);
  return NULL;
}

static void print(const cs_plan *plan, FILE *to) {
  cs_group_norm_params k;
  CS_LOAD_PLAN(plan, k);
  (void)fprintf(to, "%s, %d parts of %d pixels",
                k.channels_last ? "channels-last"
                : k.has_vectors ? "planes"
                                : "by element",
                k.blocks, k.part_pixels);
}

static convstep_status run(const convstep_context *context, const cs_kernel *kernel,
                           const cs_problem *problem, const cs_plan *plan) {
  cs_group_norm_params k;
  CS_LOAD_PLAN(plan, k);
  k.statistics = cs_statistics_in(&k.problem, problem->workspace);
  cs_visit visit;
  CS_TRY(cs_cuda_enter(context, problem->stream, &visit));
  const cudaError_t error = cs_launch_group_statistics(&k, visit.queue);
  return cs_cuda_leave(&visit, "group_norm_silu", error ? error : cs_launch_group_normalize(&k, visit.queue));
}

const cs_kernel cs_cuda_group_norm_silu = {
    .name = "stream", .operation = CONVSTEP_GROUP_NORM_SILU, .plan = plan, .print = print, .run = run};
