/* The fewest and smallest steps that reach every CUDA kernel and loader, for compute_sanitizer.sh. */
#include <stdio.h>
#include <string.h>

#include "kernels.h"

#define ALL_IN(how) .x = (how), .cache = (how), .residual = (how), .y = (how), .cache_out = (how)
#define FAST .math = CONVSTEP_MATH_FAST
#define SERVING .in_place = true, .slots = true, .bad_indices = true

/* Each runs on every tile that takes it, and has enough steps to go round the pipelines in shared memory. */
static const conv3d_case conv3d_cases[] = {
    {1, 40, 24, 1, 9, 40, ALL_IN(CHANNELS_LAST), .with_residual = true},
    {1, 40, 24, 1, 9, 40, .with_residual = true, .padding = CONVSTEP_FILL_REPLICATE},
    {1, 40, 24, 1, 7, 13, ALL_IN(CROPPED), .weight = CROPPED, .with_residual = true},
    {1, 40, 24, 1, 7, 8, .dtype = CONVSTEP_F16, .cache = CHANNELS_LAST, .padding = CONVSTEP_FILL_REPLICATE},
    {1, 40, 24, 1, 7, 13, ALL_IN(REVERSED), .padding = CONVSTEP_FILL_REFLECT},
    {1, 40, 24, 1, 9, 33, .padding = CONVSTEP_FILL_NONE, .missing_frames = 2},
    {1, 104, 24, 1, 9, 16, .per_frame = true},
    /* The thin tile. */
    {1, 64, 8, 1, 17, 16, ALL_IN(CHANNELS_LAST), .weight = CHANNELS_LAST},
    {1, 40, 3, 2, 17, 16, .missing_frames = 2, .packed = true},
    {1, 40, 3, 1, 17, 13, .dtype = CONVSTEP_F16},
    /* An fp32 y. */
    {1, 40, 24, 1, 9, 40, CONVSTEP_F32, ALL_IN(CHANNELS_LAST), .with_residual = true,
     .padding = CONVSTEP_FILL_REFLECT},
    {1, 20, 3, 1, 7, 13, CONVSTEP_F32, .with_residual = true},
    {1, 40, 24, 1, 7, 13, CONVSTEP_F16, .fp32_weight = true},
    /* Fusions. */
    {1, 64, 24, 1, 5, 20, FAST, ALL_IN(CHANNELS_LAST), .per_frame = true, .upsample = true,
     .with_residual = true, .small_residual = CS_ROWS | CS_COLUMNS, .norm = &(norm_case){.y = CHANNELS_LAST}},
    {1, 40, 136, 1, 5, 20, ALL_IN(CHANNELS_LAST), .with_residual = true,
     .norm = &(norm_case){.y = CHANNELS_LAST}},
    {1, 8, 32, 1, 5, 9, FAST, ALL_IN(CHANNELS_LAST), .shuffled = CS_ROWS, .norm = &(norm_case){0}},
    /* A pair of frames, and a triple. */
    {1, 40, 24, 2, 9, 16, FAST, ALL_IN(CHANNELS_LAST), .with_residual = true},
    {1, 40, 24, 3, 7, 16, FAST}};

static const conv1d_case conv1d_cases[] = {
    /* The common step with 2, 4 and 8 channels a thread, and on folded rows. */
    {7, 64},
    {7, 64, SERVING, .state = CHANNELS_LAST},
    {40, 2048},
    {40, 2048, SERVING, .state = CHANNELS_LAST},
    {1100, 8192},
    {1100, 8192, .state = CHANNELS_LAST},
    {43, 203},
    /* Any other step with 1, 4 and 8. */
    {7, 67, SERVING, .x = CROPPED},
    {7, 64, SERVING, .ring = true, .tokens = 7, .extra_columns = 2, .x = CHANNELS_LAST},
    {7, 64, SERVING, .speculative = true, .ragged = true, .tokens = 4, .extra_columns = 2,
     .state = CHANNELS_LAST},
    {7, 64, SERVING, .choices = true, .taps = 3, .state_dtype = CONVSTEP_F32},
    {1100, 8192, .weight_dtype = CONVSTEP_F32},
    /* Prompts along channels with 4, 2 and 1, then along time, also in bundles. */
    {1, 64, 300, .x = CHANNELS_LAST, .in_place = true},
    {2, 64, 70, .x = CHANNELS_LAST, .sequence_ids = true},
    {40, 64, 70, .ragged = true, .slots = true, .some_history = true, .taps = 7, .int64 = true},
    {2, 7, 70, .x = CHANNELS_LAST, .x_dtype = CONVSTEP_F32},
    {2, 7, 301, .in_place = true},
    {20, 21, 301, SERVING, .ragged = true, .some_history = true, .x = TRANSPOSED},
    {3, 7, 4001, .ragged = true, .slots = true, .some_history = true, .x = TRANSPOSED},
    {7, 7, 301, .ragged = true, .x = TRANSPOSED, .no_state = true, .taps = 8}};

#define LAST .x = CHANNELS_LAST, .y = CHANNELS_LAST
#define MODULATED .scale_frames = 1, .scale_height = 3, .scale_width = 1

static const norm_case norm_cases[] = {
    {1, 96, 1, 3, 19, LAST},
    {2, 520, 1, 1, 3, CONVSTEP_F32, LAST, .parameters = FOR_EACH_SAMPLE},
    {1, 12, 1, 3, 19, CONVSTEP_F32, CONVSTEP_F16, LAST},
    {1, 3, 1, 3, 19, CONVSTEP_F16},
    /* GroupNorm channels-last, in planes, and by element. */
    {1, 96, 2, 3, 19, LAST, .groups = 8, MODULATED, .scale = CHANNELS_LAST},
    {1, 96, 2, 3, 19, CONVSTEP_F32, LAST, .groups = 8, MODULATED},
    {1, 6, 2, 3, 19, CONVSTEP_F16, .groups = 2, .per_frame = true, MODULATED},
    {1, 6, 2, 9, 19, .x = CROPPED, .groups = 2}};

#define CHECK_ALL(name)                                                                                      \
  for (int i = 0; i < CS_COUNT(name##_cases); i++) {                                                         \
    char label[32];                                                                                          \
    (void)snprintf(label, sizeof label, #name " case %d", i);                                                \
    check_everywhere(name##_trial(&name##_cases[i]), false, label);                                          \
  }

/* With packed weights, a step needs a workspace only for stream-K. */
static void check_handover(const kernel *k, convstep_math math) {
  const int64_t frames = math == CONVSTEP_MATH_FAST ? 5 : 2; /* a pair and a triple */
  bool splits = false;
  for (int64_t height = 64; height <= 512 && !splits; height += 8) {
    trial t = conv3d_trial(&(conv3d_case){1, 96, 24, frames, height, 128, .math = math, .packed = true});
    staged s;
    must(stage(k->context, &t, &s));
    splits = s.plan.workspace_bytes > 0;
    if (splits) {
      sample want = expect_all(&t);
      run_staged(&s);
      fetch(&s, false);
      sample got = observe(&t, &want);
      expect_right(&got, &want, "handover", k->name);
      sample_free(&got);
      sample_free(&want);
    }
    unstage(&s);
    trial_free(&t);
  }
  cr_expect(splits, "no height makes %s use stream-K", k->name);
}

TestSuite(cuda_tour, .init = skip_without_cuda);

Test(cuda_tour, conv3d) { CHECK_ALL(conv3d); }
Test(cuda_tour, conv1d) { CHECK_ALL(conv1d); }
Test(cuda_tour, norms) { CHECK_ALL(norm); }

/* On Hopper's first direct tile and its first tile for pairs. */
Test(cuda_tour, stream_k) {
  bool done[2] = {false, false};
  EACH_KERNEL(k, CONVSTEP_CONV3D) {
    const bool pairs = strstr(k->name, "pairs");
    if (strstr(k->name, "hopper:") && !done[pairs]) {
      check_handover(k, pairs ? CONVSTEP_MATH_FAST : CONVSTEP_MATH_EXACT);
      done[pairs] = true;
    }
  }
  if (!done[0])
    cr_skip_test("no Hopper device");
}
