/* The planner of CUDA's conv1d kernels for prompts, on cards that are only described. */
#include "../backends/cuda/conv1d.h"
#include "cards.h"
#include "kernels.h"

enum { CHANNELS = 8192 };

typedef enum { TOKEN_MAJOR, ALONG_TIME, ALONG_TIME_IN_PLACE } prompt_form;

/* Of packed rows, with that many tokens in all. */
static cs_prompt_params plan_on(card which, int64_t rows, int64_t tokens, prompt_form form) {
  convstep_conv1d_args a = {sizeof a, .x = nowhere(2, (int64_t[]){tokens, CHANNELS}),
                            .weight = nowhere(2, (int64_t[]){CHANNELS, 4}),
                            .token_offsets = nowhere(1, (int64_t[]){rows + 1})};
  a.token_offsets.dtype = CONVSTEP_I32;
  if (form != TOKEN_MAJOR) {
    a.x.strides[0] = 1;
    a.x.strides[1] = tokens;
  }
  a.y = a.x;
  if (form != ALONG_TIME_IN_PLACE)
    a.y.data = (void *)((uintptr_t)1 << 40);
  plan_recorder recorder;
  convstep_plan plan = {.struct_size = sizeof plan};
  must(convstep_conv1d_plan(start_recording(&recorder, which, &cs_cuda_conv1d_prompt), &a, &plan));
  cs_prompt_params own;
  CS_LOAD_PLAN(&recorder.plan, own);
  return own;
}

Test(prompt_plan, even_one_short_prompt_has_work_for_every_sm_of_every_card) {
  for (card which = 0; which < CARD_COUNT; which++)
    for (int64_t tokens = 128; tokens <= 32768; tokens *= 4)
      for (prompt_form form = TOKEN_MAJOR; form <= ALONG_TIME; form++)
        cr_expect_geq(plan_on(which, 1, tokens, form).blocks, (unsigned)describe_card(which).processors,
                      "card %d, %d tokens", which, (int)tokens);
}

Test(prompt_plan, several_rows_along_time_are_bundled_if_short_or_in_place) {
  const int64_t rounds = 16L * CS_BUNDLE_TOKENS;
  for (card which = 0; which < CARD_COUNT; which++) {
    cr_expect_gt(plan_on(which, 200, 16000, ALONG_TIME).bundled_rows, 1);
    cr_expect_eq(plan_on(which, 200, 16000, TOKEN_MAJOR).bundled_rows, 0);
    cr_expect_eq(plan_on(which, 16, rounds - 1, ALONG_TIME).bundled_rows, 1);
    cr_expect_eq(plan_on(which, 16, rounds, ALONG_TIME).bundled_rows, 0);
    cr_expect_eq(plan_on(which, 16, rounds, ALONG_TIME_IN_PLACE).bundled_rows, 1);
    cr_expect_eq(plan_on(which, 1, 100, ALONG_TIME).bundled_rows, 0);
  }
}

Test(prompt_plan, neighbouring_blocks_take_the_same_channels_unless_rows_stay_whole) {
  const cs_prompt_params cut = plan_on(H100, 4, 8192, ALONG_TIME),
                         whole = plan_on(H100, 1100, 1100000, ALONG_TIME);
  cr_expect_eq(cut.adjacent_parts.value * cut.slabs.value, cut.blocks);
  cr_expect_eq(whole.part_shift, CS_WHOLE_ROWS);
  cr_expect_eq(whole.adjacent_parts.value, 1);
}
