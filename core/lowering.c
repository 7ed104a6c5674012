#include "lowering.h"

static cs_problem phase_of_shuffle(const cs_problem *whole, int phase) {
  cs_problem step = *whole;
  cs_conv3d *p = &step.conv3d;
  p->weight.out_channels /= cs_count_phases(p->shuffled);
  p->out_channels = p->weight.out_channels;
  const int64_t first_filter = phase * p->out_channels;
  p->weight.view.data = cs_skip(p->weight.view.data, p->weight.dtype, first_filter * p->weight.view.batch);
  p->bias = cs_skip(p->bias, p->bias_dtype, first_filter * p->bias_stride);
  p->y = cs_phase_view(p->y, p->y_dtype, p->shuffled, 0, phase);
  p->residual = cs_phase_view(p->residual, p->weight.dtype, p->shuffled, p->small_residual, phase);
  if (phase > 0)
    p->cache_out = (cs_volume){0};
  p->shuffled = p->small_residual = 0;
  step.norm_of_y = NULL;
  return step;
}

static cs_problem with_residual_in_y(const cs_problem *whole) {
  cs_problem step = *whole;
  step.conv3d.residual = step.conv3d.y;
  step.conv3d.small_residual = 0;
  return step;
}

static convstep_status plan_step(const convstep_context *context, const cs_problem *problem, int index,
                                 cs_lowering *l) {
  l->step = problem->conv3d.shuffled ? phase_of_shuffle(problem, index) : with_residual_in_y(problem);
  return cs_choose(context, &l->step, &l->choice);
}

static convstep_status plan_convolution(const convstep_context *context, const cs_problem *problem,
                                        cs_lowering *l) {
  const cs_conv3d *p = &problem->conv3d;
  const int takes = p->shuffled ? CS_TAKES_SHUFFLE : p->small_residual ? CS_TAKES_UPSAMPLED_RESIDUAL : 0;
  l->steps = 1;
  l->is_whole = true;
  if (cs_count_pixels(p->size) == 0)
    return cs_choose_nothing(&l->choice);
  if (!takes)
    return cs_choose(context, problem, &l->choice);
  if (cs_try_to_choose(context, problem, takes, &l->choice))
    return CONVSTEP_OK;
  l->steps = cs_count_phases(p->shuffled);
  l->is_whole = false;
  int64_t bytes = 0;
  for (int index = l->steps - 1; index >= 0; index--) { /* backwards, which leaves the first ready to run */
    CS_TRY(plan_step(context, problem, index, l));
    bytes = cs_max(bytes, (int64_t)l->choice.plan.workspace_bytes);
  }
  l->choice.plan.workspace_bytes = (size_t)bytes;
  return CONVSTEP_OK;
}

/* A forced kernel is the convolution's. */
static convstep_status plan_norm(const convstep_context *context, const cs_problem *problem, cs_lowering *l) {
  if (!problem->norm_of_y || !l->choice.kernel || l->choice.plan.fuses_norm)
    return cs_choose_nothing(&l->norm_choice);
  convstep_context unforced = *context;
  unforced.forced_kernel = NULL;
  unforced.forced_variant = -1;
  l->norm =
      (cs_problem){.operation = CONVSTEP_NORM_SILU, .stream = problem->stream, .norm = *problem->norm_of_y};
  return cs_choose(&unforced, &l->norm, &l->norm_choice);
}

convstep_status cs_lower(const convstep_context *context, const cs_problem *problem, cs_lowering *l) {
  CS_TRY(plan_convolution(context, problem, l));
  return plan_norm(context, problem, l);
}

convstep_status cs_run_lowered(const convstep_context *context, const cs_problem *problem, cs_lowering *l) {
  if (!l->is_whole && !problem->conv3d.shuffled)
    CS_TRY(context->backend->upsample_residual(context, &problem->conv3d, problem->stream));
  l->step.workspace = problem->workspace;
  for (int index = 0; index < l->steps; index++) {
    if (index > 0)
      CS_TRY(plan_step(context, problem, index, l));
    CS_TRY(cs_run(context, l->is_whole ? problem : &l->step, &l->choice));
  }
  return cs_run(context, &l->norm, &l->norm_choice);
}
