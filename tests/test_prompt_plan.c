/* The planner of CUDA's conv1d kernels for prompts, on cards that are only described. */
#include "../backends/cuda/conv1d.h"
#include "cards.h"
#include "kernels.h"

enum { CHANNELS = 8192 };

static cs_prompt_params latest;

static const char *record_plan(const convstep_context *context, const cs_kernel *row,
                               const cs_problem *problem, cs_plan *plan) {
  const char *reason = cs_cuda_conv1d_prompt.plan(context, row, problem, plan);
  CS_LOAD_PLAN(plan, latest);
  return reason;
}

/* Of packed rows, with that many tokens in all. */
static cs_prompt_params plan_on(card which, int64_t rows, int64_t tokens, bool along_time) {
  static const cs_kernel row = {.name = "prompt", .operation = CONVSTEP_CONV1D, .plan = record_plan};
  static const cs_kernel *const kernels[] = {&row, NULL};
  static const cs_backend backend = {.id = CONVSTEP_BACKEND_CUDA, .name = "recorded", .kernels = kernels};
  cs_device device = describe_card(which);
  const convstep_context context = {.backend = &backend, .forced_variant = -1, .state = &device};
  convstep_conv1d_args a = {sizeof a, .x = nowhere(2, (int64_t[]){tokens, CHANNELS}),
                            .weight = nowhere(2, (int64_t[]){CHANNELS, 4}),
                            .token_offsets = nowhere(1, (int64_t[]){rows + 1})};
  a.token_offsets.dtype = CONVSTEP_I32;
  if (along_time) {
    a.x.strides[0] = 1;
    a.x.strides[1] = tokens;
  }
  a.y = a.x;
  a.y.data = (void *)((uintptr_t)1 << 40);
  convstep_plan plan = {.struct_size = sizeof plan};
  must(convstep_conv1d_plan(&context, &a, &plan));
  return latest;
}

Test(prompt_plan, even_one_short_prompt_has_work_for_every_sm_of_every_card) {
  for (card which = 0; which < CARD_COUNT; which++)
    for (int64_t tokens = 128; tokens <= 32768; tokens *= 4)
      for (int along_time = 0; along_time < 2; along_time++)
        cr_expect_geq(plan_on(which, 1, tokens, along_time).blocks, (unsigned)describe_card(which).processors,
                      "card %d, %d tokens", which, (int)tokens);
}

Test(prompt_plan, only_several_short_rows_along_time_are_bundled) {
  for (card which = 0; which < CARD_COUNT; which++) {
    cr_expect_gt(plan_on(which, 200, 16000, true).bundled_rows, 1);
    cr_expect_eq(plan_on(which, 200, 16000, false).bundled_rows, 0);
    cr_expect_eq(plan_on(which, 16, 16000, true).bundled_rows, 0);
    cr_expect_eq(plan_on(which, 1, 100, true).bundled_rows, 0);
  }
}
