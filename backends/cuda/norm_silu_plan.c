/* The CUDA norm_silu kernel's row. */
#include <limits.h>

#include "conv3d.h"
#include "norm_silu.h"

/* The distance from each pixel to the next in an aligned channels-last volume; 0 if they are not evenly
 * spaced. */
static int64_t pixel_step(const cs_volume *v, int64_t channels, cs_coord size) {
  const int64_t sizes[] = {size.column, size.row, size.frame, size.batch};
  const int64_t strides[] = {v->column, v->row, v->frame, v->batch};
  int64_t step = 0, pixels = 1;
  if (cs_whole_layout_of(v, channels, size) != CS_CHANNELS_LAST)
    return 0;
  for (int i = 0; i < CS_COUNT(sizes); pixels *= sizes[i++]) {
    step = step ? step : strides[i];
    if (sizes[i] > 1 && strides[i] != step * pixels)
      return 0;
  }
  return step;
}

static cs_norm_params choose(const cs_norm *p) {
  cs_norm_params k = {*p, cs_count_pixels(p->size), 0, pixel_step(&p->x, p->channels, p->size),
                      pixel_step(&p->y, p->channels, p->size)};
  const bool wide_gamma = p->gamma_dtype == p->dtype && p->gamma_stride == 1 && cs_is_aligned(p->gamma, 16);
  for (int lanes = 32; k.x_step && k.y_step && wide_gamma && lanes > 0; lanes /= 2)
    if (p->channels <= (int64_t)lanes * CS_NORM_VECS * 8)
      k.lanes = lanes;
  return k;
}

static const char *plan(const convstep_context *context, const cs_kernel *kernel, const cs_problem *problem,
                        cs_plan *plan) {
  const cs_norm_params k = choose(&problem->norm);
  CS_SAVE_PLAN(plan, k);
  return k.pixels * cs_max(k.lanes, 1) / CS_NORM_THREADS >= INT_MAX ? "it needs more than 2^31 blocks" : NULL;
}

static void print(const cs_plan *plan, FILE *to) {
  cs_norm_params k;
  CS_LOAD_PLAN(plan, k);
  (void)fprintf(to, k.lanes ? "one pass, %d lanes a pixel" : "two passes, a thread a pixel", k.lanes);
}

static convstep_status run(const convstep_context *context, const cs_kernel *kernel,
                           const cs_problem *problem, const cs_plan *plan) {
  cs_norm_params k;
  CS_LOAD_PLAN(plan, k);
  cs_visit visit;
  CS_TRY(cs_cuda_enter(context, problem->stream, &visit));
  return cs_cuda_leave(&visit, "norm_silu", cs_launch_norm_silu(&k, visit.queue));
}

const cs_kernel cs_cuda_norm_silu = {
    .name = "stream", .operation = CONVSTEP_NORM_SILU, .plan = plan, .print = print, .run = run};
