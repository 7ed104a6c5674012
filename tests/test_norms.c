#include <stdio.h>
#include <string.h>

#include "kernels.h"

#define BOTH_IN(how) .x = (how), .y = (how)

Test(norm_silu, shapes_layouts_and_types) {
  const int64_t channels[] = {1, 3, 8, 96, 192, 384, 1024, 1032};
  for (int i = 0; i < CS_COUNT(channels) * (PAGED + 1); i++) {
    const uint64_t bits = mix((uint64_t)i + 1);
    const layout how = (layout)(i / CS_COUNT(channels));
    char label[32];
    (void)snprintf(label, sizeof label, "case %d", i);
    check_everywhere(
        norm_trial(&(norm_case){
            2, channels[i % CS_COUNT(channels)], 2, 3, 19, bits % 3 ? CONVSTEP_BF16 : CONVSTEP_F16,
            .fp32_gamma = how != CHANNELS_LAST && bits >> 8 & 1, .in_place = bits >> 9 & 1, .x = how,
            .y = how == FRAMES_FIRST ? CHANNELS_LAST : how, .no_activation = (bits >> 10 & 3) == 0}),
        false, label);
  }
}

Test(norm_silu, a_pixel_of_zeros_stays_zero) {
  trial t = norm_trial(&(norm_case){1, 96, 1, 2, 5, .x = CHANNELS_LAST, .y = CHANNELS_LAST});
  memset(t.args.norm.x.data, 0, (size_t)count_elements(&t.args.norm.x) * 2);
  check_everywhere(t, true, "zeros");
}

/* Half of them have the layout that the kernels are quickest in. */
static norm_case random_case(uint64_t *random) {
  const layout how = draw(random, 0, 1) ? CHANNELS_LAST : (layout)draw(random, DENSE, PAGED);
  norm_case c = {draw(random, 1, 2), BOTH_IN(how), .scale = how};
  c.frames = draw(random, 1, 3);
  c.dtype = (convstep_dtype)draw(random, CONVSTEP_BF16, CONVSTEP_F32);
  c.fp32_gamma = draw(random, 0, 1);
  c.in_place = draw(random, 0, 1);
  c.y = draw(random, 0, 3) ? how : (layout)draw(random, DENSE, PAGED);
  c.no_activation = draw(random, 0, 3) == 0;
  c.parameters = (norm_parameters)draw(random, GAMMA_ALONE, FOR_EACH_SAMPLE);
  c.epsilon = (float)draw(random, 0, 2);
  return c;
}

static void check_case(const norm_case *c, int index) {
  char label[32];
  (void)snprintf(label, sizeof label, "case %d", index);
  check_everywhere(norm_trial(c), false, label);
}

Test(norm_silu, random_options) {
  const int64_t channels[] = {1, 5, 12, 128, 520, 1024, 2056};
  uint64_t random = 1000;
  for (int i = 0; i < 8 * CS_COUNT(channels); i++) {
    norm_case c = random_case(&random);
    c.channels = channels[i % CS_COUNT(channels)];
    c.y_dtype = c.dtype == CONVSTEP_F32 && !c.in_place && i % 2 ? CONVSTEP_F16 : c.dtype;
    c.height = draw(&random, 1, 2);
    c.width = draw(&random, 1, c.channels > 128 ? 5 : 35);
    check_case(&c, i);
  }
}

Test(norm_silu, fp16_from_fp32) {
  const int64_t channels[] = {12, 96, 1028};
  for (int i = 0; i < 2 * CS_COUNT(channels); i++)
    check_case(
        &(norm_case){2, channels[i / 2], 1, 2, 19, CONVSTEP_F32, CONVSTEP_F16, BOTH_IN((layout)(i % 2))}, i);
}

Test(norm_silu, the_first_releases_struct_needs_no_new_field) {
  trial t = norm_trial(&(norm_case){1, 8, 1, 2, 3});
  convstep_norm_silu_args *a = &t.args.norm;
  a->struct_size = offsetof(convstep_norm_silu_args, beta);
  a->beta.rank = -1;
  a->epsilon = -1;
  check_everywhere(t, false, "an older caller");
}

Test(group_norm_silu, random_options) {
  /* Groups within a vector, across vectors and across the CPU's spans, and more channels than threads. */
  const int64_t sizes[][2] = {{1, 3},   {5, 3},   {8, 1},   {1, 24},  {32, 4},
                              {32, 12}, {32, 24}, {264, 1}, {2, 1028}};
  uint64_t random = 2000;
  for (int i = 0; i < 10 * CS_COUNT(sizes); i++) {
    norm_case c = random_case(&random);
    c.groups = sizes[i % CS_COUNT(sizes)][0];
    c.channels = c.groups * sizes[i % CS_COUNT(sizes)][1];
    c.epsilon += 1e-5F;
    c.mean = (float)draw(&random, -2, 2);
    c.per_frame = draw(&random, 0, 1);
    c.scale_frames = draw(&random, 0, 1) ? 0 : draw(&random, 0, 1) ? 1 : c.frames;
    c.scale = draw(&random, 0, 3) ? c.scale : (layout)draw(&random, DENSE, PAGED);
    c.scale_height = draw(&random, 1, 2);
    c.scale_width = draw(&random, 1, c.channels > 128 ? 2 : 11);
    c.height = c.scale_height * draw(&random, 1, 2);
    c.width = c.scale_width * draw(&random, 1, 3);
    check_case(&c, i);
  }
}

/* Each has several parts to a group on every backend, and the last is short. */
static const norm_case long_cases[] = {
    {1, 2, 2, 183, 185, .groups = 1, .scale_frames = 2, .scale_height = 61, .scale_width = 5},
    {1, 2, 2, 5, 1803, CONVSTEP_F32, .x = FRAMES_FIRST, .groups = 2, .mean = 1000},
    {1, 2, 2, 9, 1030, CONVSTEP_F16, .x = CROPPED, .groups = 1, .scale_frames = 1, .scale_height = 9,
     .scale_width = 1030},
    {2, 24, 2, 24, 50, BOTH_IN(CHANNELS_LAST), .groups = 2, .per_frame = true, .scale_frames = 2,
     .scale_height = 6, .scale_width = 25, .scale = CHANNELS_LAST},
    {1, 96, 3, 21, 23, CONVSTEP_F32, BOTH_IN(CHANNELS_LAST), .in_place = true, .groups = 8, .mean = -3e5F}};

Test(group_norm_silu, long_slabs) {
  for (int i = 0; i < CS_COUNT(long_cases); i++)
    check_case(&long_cases[i], i);
}

Test(group_norm_silu, neither_threads_nor_a_second_run_change_a_bit) {
  for (layout how = DENSE; how <= CHANNELS_LAST; how++) {
    trial t = norm_trial(&(norm_case){1, 32, 2, 60, 61, CONVSTEP_F32, BOTH_IN(how), .groups = 4, .mean = 7});
    sample windows = expect_all(&t);
    EACH_KERNEL(k, CONVSTEP_GROUP_NORM_SILU) {
      kernel alone = *k;
      alone.context = open_context(k->backend, k->name, 1);
      sample first, second;
      cr_assert(sample_on(k, &t, &windows, &first, "a team") &&
                sample_on(&alone, &t, &windows, &second, "alone"));
      cr_expect(same_bits(&first, &second), "layout %d on %s", how, k->name);
      sample_free(&first);
      sample_free(&second);
      convstep_context_destroy(alone.context);
    }
    sample_free(&windows);
    trial_free(&t);
  }
}
