/* The staged kernel on a GPU: its bands, its loaders, and what fp16 between its stages must not do. */
#include <math.h>
#include <stdio.h>

#include "element.h"
#include "kernels.h"

#define ALL_IN(how)                                                                                          \
  .x = (how), .cache = (how), .weight = (how), .residual = (how), .y = (how), .cache_out = (how)

static kernel staged_within(size_t limit) {
  const convstep_context_options options = {sizeof options, CONVSTEP_BACKEND_CUDA, .kernel = "staged",
                                            .workspace_limit = limit};
  kernel k = {"staged", CONVSTEP_BACKEND_CUDA};
  if (convstep_context_create(&options, &k.context) != CONVSTEP_OK)
    cr_skip_test("%s", convstep_last_error());
  return k;
}

static trial fast_trial(conv3d_case c) {
  c.math = CONVSTEP_MATH_FAST;
  return conv3d_trial(&c);
}

static sample run_fast(const kernel *k, const trial *t, const sample *want) {
  sample got;
  cr_assert(sample_on(k, t, want, &got, "staged"));
  return got;
}

static void check(const kernel *k, conv3d_case c, int index) {
  trial t = fast_trial(c);
  sample want = expect_all(&t), got = run_fast(k, &t, &want);
  char label[32];
  (void)snprintf(label, sizeof label, "case %d", index);
  expect_right(&got, &want, label, k->name);
  sample_free(&got);
  sample_free(&want);
  trial_free(&t);
}

Test(staged, every_loader_and_option) {
  const conv3d_case cases[] = {
      {1, 1, 1, 1, 1, 1},
      {2, 136, 72, 2, 9, 21, .with_residual = true},
      {2, 136, 72, 2, 9, 21, ALL_IN(CHANNELS_LAST), .residual_in_place = true, .fp32_bias = true},
      {1, 67, 65, 3, 5, 38, ALL_IN(CHANNELS_LAST), .residual_in_place = true},
      {1, 66, 70, 1, 8, 8, ALL_IN(SLICED_LAST), .with_residual = true, .no_bias = true, .no_carry = true},
      {1, 40, 24, 2, 7, 13, ALL_IN(CROPPED), .with_residual = true},
      {1, 40, 24, 2, 7, 13, ALL_IN(REVERSED), .with_residual = true},
      {1, 40, 24, 2, 7, 13, .x = CHANNELS_LAST, .y = CHANNELS_LAST, .with_residual = true},
      {1, 75, 70, 2, 8, 9, .packed = true},
      {1, 75, 70, 2, 8, 9, .transformed = true},
      {2, 72, 40, 3, 9, 10, .per_frame = true},
      {1, 72, 40, 2, 9, 10, .per_frame = true, ALL_IN(CHANNELS_LAST), .transformed = true},
      {1, 1792, 8, 1, 4, 5}};
  const kernel k = staged_within(WORKSPACE_LIMIT);
  for (int i = 0; i < CS_COUNT(cases); i++)
    check(&k, cases[i], i);
  convstep_context_destroy(k.context);
}

Test(staged, every_history) {
  const kernel k = staged_within(WORKSPACE_LIMIT);
  for (int i = 0; i < 2 * 2 * 3 * 2; i++)
    check(&k,
          (conv3d_case){1, 8, 24, 1 + i / 4 % 3, 5, 6, .missing_frames = 1 + i % 2, .history = i / 2 % 2,
                        ALL_IN(i / 12 ? CHANNELS_LAST : DENSE)},
          i);
  convstep_context_destroy(k.context);
}

/* The last tile's frame ends at its first, at its last, and at neither pixel. */
Test(staged, every_padding_of_each_axis) {
  const int64_t sides[][2] = {{2, 2}, {5, 9}, {8, 12}};
  const kernel k = staged_within(WORKSPACE_LIMIT);
  for (int i = 0; i < CS_COUNT(sides) * 32; i++)
    check(&k,
          (conv3d_case){2, 8, 24, 1, sides[i / 32][0], sides[i / 32][1], .padding = i / 2 % 4,
                        .has_column_padding = true, .column_padding = i / 8 % 4,
                        ALL_IN(i % 2 ? CHANNELS_LAST : DENSE)},
          i);
  convstep_context_destroy(k.context);
}

/* The filters alone would take 2.7 MB, and the 42 tiles 1.4 MB more. So these limits make bands of tiles, of
 * channels, and of both. */
Test(staged, bands) {
  for (int i = 0; i < 4 * 3; i++) {
    const kernel k = staged_within((size_t[]){3400000, 2400000, 1200000, 1000000}[i / 3]);
    check(&k,
          (conv3d_case){2, 40, 136, 2, 9, 27, .residual_in_place = true, .transformed = i % 3 == 2,
                        ALL_IN(i % 3 ? CHANNELS_LAST : DENSE)},
          i);
    convstep_context_destroy(k.context);
  }
}

Test(staged, packing_changes_no_bit) {
  const kernel k = staged_within(WORKSPACE_LIMIT);
  trial t = fast_trial((conv3d_case){1, 72, 80, 2, 8, 12});
  sample want = expect_all(&t), plain = run_fast(&k, &t, &want);
  for (int i = 0; i < 2; i++) {
    t.packed = true;
    t.transformed = i;
    sample packed = run_fast(&k, &t, &want);
    cr_expect(same_bits(&packed, &plain), "case %d", i);
    sample_free(&packed);
  }
  sample_free(&plain);
  sample_free(&want);
  trial_free(&t);
  convstep_context_destroy(k.context);
}

/* ---- Range ---- */

enum { CHANNELS = 72, FRAMES = 5, HEIGHT = 10, WIDTH = 26, PIXELS = HEIGHT * WIDTH };

static trial range_trial(int index) {
  return fast_trial((conv3d_case){1, CHANNELS, CHANNELS, FRAMES, HEIGHT, WIDTH, .no_bias = true,
                                  ALL_IN(index % 2 ? CHANNELS_LAST : DENSE)});
}

static void set(const convstep_tensor *view, int64_t index, float value) {
  cs_store(element_at(view, index), view->dtype, 0, value);
}

static float get(const convstep_tensor *view, int64_t index) {
  return cs_load(element_at(view, index), view->dtype, 0);
}

/* Factors for the test data. A zero factor stands for 1, but for `blank_frames`. */
typedef struct {
  float frames[2 + FRAMES], data, weights;
  float some_inputs, their_weights; /* every 29th input channel, in the data and in the weights */
  float some_outputs;               /* every 29th output channel */
  unsigned blank_frames;            /* a bit for each stream frame of zeros */
  bool same_signs;                  /* so that sums grow as fast as they can */
} scaling;

static float or_one(float factor) { return factor ? factor : 1; }

static float scaled(const scaling *s, float value, float factor) {
  return (s->same_signs ? 1.99F : value) * factor;
}

static void scale_frames(const convstep_tensor *view, const scaling *s, int64_t first_frame) {
  for (int64_t i = 0; i < count_elements(view); i++) {
    const int64_t frame = first_frame + i / PIXELS % view->shape[2], channel = i / PIXELS / view->shape[2];
    const float factor =
        or_one(s->frames[frame]) * or_one(s->data) * (channel % 29 ? 1 : or_one(s->some_inputs));
    set(view, i, s->blank_frames >> frame & 1 ? 0 : scaled(s, get(view, i), factor));
  }
}

static void scale(const convstep_conv3d_args *a, const scaling *s) {
  scale_frames(&a->cache, s, 0);
  scale_frames(&a->x, s, 2);
  for (int64_t i = 0; i < count_elements(&a->weight); i++)
    set(&a->weight, i,
        scaled(s, get(&a->weight, i),
               or_one(s->weights) * (i / 27 % CHANNELS % 29 ? 1 : or_one(s->their_weights)) *
                   (i / 27 / CHANNELS % 29 ? 1 : or_one(s->some_outputs))));
}

/* Each channel of each frame counts on its own, so that no loud one hides a quiet one. */
static int count_bad_planes(const sample *got, const sample *want) {
  int bad = 0;
  for (int64_t plane = 0; plane < want->value_count; plane += PIXELS) {
    double error = 0, size = 0;
    for (int64_t i = plane; i < plane + PIXELS; i++) {
      error += pow((double)got->values[i] - want->values[i], 2);
      size += pow(want->values[i], 2);
    }
    bad += !(error <= 5e-3 * 5e-3 * size);
  }
  return bad;
}

static void check_scalings(const scaling *scalings, int count) {
  const kernel k = staged_within(WORKSPACE_LIMIT);
  for (int i = 0; i < 2 * count; i++) {
    trial t = range_trial(i);
    scale(&t.args.conv3d, &scalings[i / 2]);
    sample want = expect_all(&t), got = run_fast(&k, &t, &want), again = run_fast(&k, &t, &want);
    cr_expect_eq(count_bad_planes(&got, &want), 0, "scaling %d, layout %d: %d planes are off, error %.2e",
                 i / 2, i % 2, count_bad_planes(&got, &want), compare(&got, &want).error);
    cr_expect(compare(&got, &want).carry_exact && same_bits(&got, &again), "scaling %d, layout %d", i / 2,
              i % 2);
    sample_free(&again);
    sample_free(&got);
    sample_free(&want);
    trial_free(&t);
  }
  convstep_context_destroy(k.context);
}

Test(staged, data_and_weights_of_any_size) {
  const scaling scalings[] = {{.data = 1e10F},
                              {.data = 1e-10F, .weights = 1e-10F},
                              {.data = 1e37F},
                              {.data = 1e-36F, .weights = 1e30F},
                              {.data = 1e30F, .weights = 1e-34F}};
  check_scalings(scalings, CS_COUNT(scalings));
}

/* The first two sit at either end of what the usual exponent fits. */
Test(staged, the_largest_and_the_smallest_sums) {
  const scaling scalings[] = {{.data = 128, .same_signs = true},
                              {.data = 0x1p-6F},
                              {.data = 0x1p-6F, .some_inputs = 0x1p-20F},
                              {.data = 60}};
  check_scalings(scalings, CS_COUNT(scalings));
}

Test(staged, loud_and_quiet_channels) {
  const scaling scalings[] = {{.some_inputs = 1e10F},
                              {.some_inputs = 1e10F, .their_weights = 1e-10F},
                              {.some_inputs = 1e-10F, .their_weights = 1e10F},
                              {.some_inputs = 1e20F, .their_weights = 1e-44F}, /* which round to zeros */
                              {.some_outputs = 1e10F},
                              {.some_outputs = 1e-10F, .some_inputs = 1e5F, .their_weights = 1e-5F}};
  check_scalings(scalings, CS_COUNT(scalings));
}

/* These make seams: the first of every tile, and the second of only some. */
Test(staged, frames_of_different_sizes) {
  const scaling scalings[] = {{{1e10F, 1e-10F, 1e-10F, 1e-10F, 1, 1e10F, 1e-20F}},
                              {{1, 70, 70, 1, 0.008F, 0.008F, 0.008F}},
                              {{20, 20, 200, 200, 2000, 2000, 20000}},
                              {.data = 1e-10F, .blank_frames = 0x3d},
                              {{1, 1, 1, 1e10F, 1, 1, 1e-10F}, .blank_frames = 0x33}};
  check_scalings(scalings, CS_COUNT(scalings));
}

/* Whatever becomes of one frame, in data that takes the usual exponent and in data that does not. */
Test(staged, no_later_frame_changes_a_bit) {
  const float factors[] = {1e20F, 1e-20F, 0, NAN, INFINITY};
  const kernel k = staged_within(WORKSPACE_LIMIT);
  for (int i = 0; i < 2; i++) {
    trial clean = range_trial(i);
    scale(&clean.args.conv3d, &(scaling){.data = i ? 1 : 1e-6F});
    sample windows = expect_all(&clean), before = run_fast(&k, &clean, &windows);
    for (int j = 0; j < 2 * CS_COUNT(factors); j++) {
      const int64_t frame = j % 2 ? 1 : FRAMES - 1;
      trial t = trial_clone(&clean);
      const convstep_tensor later = slice(t.args.conv3d.x, 2, frame, 1);
      for (int64_t at = 0; at < count_elements(&later); at++)
        set(&later, at, get(&later, at) * factors[j / 2]);
      sample after = run_fast(&k, &t, &windows);
      int earlier = 0, others = 0;
      for (int64_t at = 0; at < after.value_count; at++)
        *(at / PIXELS % FRAMES < frame ? &earlier : &others) += after.values[at] != before.values[at];
      cr_expect(earlier == 0 && others > 0, "data %d, change %d: %d earlier outputs differ", i, j, earlier);
      sample_free(&after);
      trial_free(&t);
    }
    sample_free(&before);
    sample_free(&windows);
    trial_free(&clean);
  }
  convstep_context_destroy(k.context);
}

/* One in a corner, one where four tiles meet, and one in the cache. The other outputs stay right. */
Test(staged, a_nan_or_an_infinity_spoils_only_its_window) {
  const kernel k = staged_within(WORKSPACE_LIMIT);
  for (int i = 0; i < 4; i++) {
    trial t = range_trial(i);
    convstep_conv3d_args *a = &t.args.conv3d;
    a->padding = i / 2 ? CONVSTEP_FILL_REFLECT : CONVSTEP_FILL_ZEROS;
    scale(a, &(scaling){.data = i / 2 ? 1e6F : 1});
    set(&a->x, count_elements(&a->x) - 1, NAN);
    set(&a->x, (3 * FRAMES + 1) * PIXELS + 4 * WIDTH + 7, INFINITY);
    set(&a->cache, 1 * WIDTH + 17, -INFINITY);
    sample want = expect_all(&t), got = run_fast(&k, &t, &want);
    int wrong = 0;
    for (int64_t at = 0; at < want.value_count; at++) {
      wrong += isfinite(got.values[at]) != isfinite(want.values[at]);
      if (!isfinite(want.values[at]))
        got.values[at] = want.values[at] = 0;
    }
    cr_expect(wrong == 0 && count_bad_planes(&got, &want) == 0, "case %d: %d outputs", i, wrong);
    cr_expect(compare(&got, &want).carry_exact, "case %d", i);
    sample_free(&got);
    sample_free(&want);
    trial_free(&t);
  }
  convstep_context_destroy(k.context);
}

/* For compute_sanitizer.sh: every loader, bands of both kinds, a second exponent and seams. */
Test(cuda_tour, staged) {
  const conv3d_case cases[] = {{1, 40, 72, 2, 9, 13, .with_residual = true, .missing_frames = 1},
                               {1, 40, 72, 2, 9, 13, ALL_IN(CHANNELS_LAST), .residual_in_place = true},
                               {1, 9, 9, 1, 5, 5, ALL_IN(CROPPED)},
                               {1, 40, 8, 1, 5, 5, .packed = true},
                               {1, 40, 8, 1, 5, 5, .transformed = true}};
  const kernel k = staged_within(1120000);
  for (int i = 0; i < CS_COUNT(cases); i++) {
    trial t = fast_trial(cases[i]);
    set(&t.args.conv3d.x, 0, 1e9F);
    sample want = expect_all(&t), got = run_fast(&k, &t, &want);
    expect_right(&got, &want, "a loud pixel", k.name);
    sample_free(&got);
    sample_free(&want);
    trial_free(&t);
  }
  convstep_context_destroy(k.context);
}
