/* conv1d against the reference: one table of cases, for every kernel. */
#include <stdio.h>

#include "element.h"
#include "kernels.h"

#define CASE(...)                                                                                            \
  {                                                                                                          \
#__VA_ARGS__, { __VA_ARGS__ }                                                                            \
  }
#define SERVING .in_place = true, .slots = true, .bad_indices = true

static const struct {
  const char *label;
  conv1d_case c;
} cases[] = {
    /* The contract's shapes, sizes of 1, ragged sizes, and more rows than one grid dimension holds. */
    CASE(64, 256),
    CASE(129, 512),
    CASE(257, 128),
    CASE(32, 1024),
    CASE(1, 1),
    CASE(1, 4104),
    CASE(7, 3),
    CASE(43, 203),
    CASE(19, 2100),
    CASE(65537, 8),
    CASE(1100, 8192),
    /* Serving: a pool in place, in both layouts, with padding rows among the others. */
    CASE(37, 2080, SERVING),
    CASE(37, 2080, SERVING, .state = FRAMES_FIRST, .history_first = true, .keep_padding = true),
    CASE(65537, 4, SERVING, .state = PAGED),
    CASE(37, 96, SERVING, .extra_columns = 1, .tokens = 1),
    CASE(37, 96, SERVING, .x = CROPPED, .no_bias = true),
    CASE(37, 96, SERVING, .taps = 3, .extra_columns = 1, .no_bias = true, .no_activation = true),
    CASE(37, 96, SERVING, .state_dtype = CONVSTEP_F32, .weight_dtype = CONVSTEP_F32),
    CASE(37, 96, SERVING, .x_dtype = CONVSTEP_F32, .state_dtype = CONVSTEP_F16),
    CASE(37, 96, SERVING, .x_dtype = CONVSTEP_F16, .state_dtype = CONVSTEP_F16, .weight_dtype = CONVSTEP_F16),
    CASE(37, 96, SERVING, .ring = true, .tokens = 7, .extra_columns = 2, .x = CHANNELS_LAST),
    CASE(37, 96, SERVING, .speculative = true, .tokens = 3, .extra_columns = 2, .x = CHANNELS_LAST),
    CASE(37, 96, SERVING, .speculative = true, .ragged = true, .tokens = 4, .extra_columns = 2,
         .state = FRAMES_FIRST),
    CASE(37, 96, SERVING, .choices = true, .history_first = true, .extra_columns = 2),
    CASE(37, 96, SERVING, .int64 = true),
    CASE(37, 96, SERVING, .taps = 7, .extra_columns = 1),
    /* Prompts in several parts, contiguous along channels and along time, with unaligned rows of the latter.
     */
    CASE(2, 520, 150, .x = CHANNELS_LAST),
    CASE(1, 40, 1100, .x = CHANNELS_LAST, .in_place = true),
    CASE(2, 9, 2501),
    CASE(1, 9, 2501, .in_place = true, .state_dtype = CONVSTEP_F32),
    CASE(2, 24, 300, .x = CHANNELS_LAST, .sequence_ids = true),
    CASE(2, 5, 300, .sequence_ids = true, .taps = 8, .int64 = true),
    /* Large enough for the CPU's threads to cut time. */
    CASE(1, 32, 6000, .x = CHANNELS_LAST),
    CASE(3, 32, 6000, .ragged = true, .x = TRANSPOSED, .taps = 5),
    /* Packed, with rows that are empty or shorter than the filter. */
    CASE(40, 16, 90, .ragged = true, .slots = true, .some_history = true, .history_first = true),
    CASE(40, 5, 300, .ragged = true, .slots = true, .some_history = true, .x = REVERSED,
         .no_state_out = true),
    CASE(40, 5, 300, .ragged = true, .slots = true, .no_state = true, .x = TRANSPOSED),
    CASE(40, 21, 160, SERVING, .ragged = true, .some_history = true, .x = TRANSPOSED, .keep_padding = true),
    CASE(40, 21, 20, SERVING, .ragged = true, .some_history = true, .x = TRANSPOSED, .state = FRAMES_FIRST),
    CASE(40, 21, 160, .ragged = true, .slots = true, .some_history = true, .x = TRANSPOSED),
    CASE(40, 16, 3, SERVING, .ragged = true, .some_history = true, .taps = 8),
    CASE(1100, 8, 3, .ragged = true, .no_state = true),
    /* Packed and contiguous along time, but too long or too few for bundles. */
    CASE(12, 9, 4000, .ragged = true, .slots = true, .bad_indices = true, .some_history = true,
         .x = TRANSPOSED),
    CASE(1030, 1, 1600, .ragged = true, .no_state = true, .x = TRANSPOSED),
    CASE(1, 21, 300, .ragged = true, .x = TRANSPOSED),
};

Test(conv1d, cases) {
  for (int i = 0; i < CS_COUNT(cases); i++)
    check_everywhere(conv1d_trial(&cases[i].c), false, cases[i].label);
}

Test(conv1d, small_integers_are_exact) {
  for (int i = 0; i < CS_COUNT(cases); i++) {
    conv1d_case c = cases[i].c;
    c.data = INTEGERS;
    c.no_activation = true;
    c.bad_indices &= c.in_place; /* or tokens of no row would keep a new y's poison, which equals nothing */
    if (c.rows * c.channels < 1 << 20)
      check_everywhere(conv1d_trial(&c), true, cases[i].label);
  }
}

/* Turns a step into one of what the kernels for prompts add. */
static void make_prompt(conv1d_case *c, uint64_t *random) {
  const uint64_t bits = mix(++*random);
  const bool resumes = c->ring || c->speculative;
  c->rows = draw(random, 1, 4);
  c->channels = draw(random, 1, 6) * (bits & 3 ? 4 : 1);
  c->tokens = (int)draw(random, 1, bits >> 2 & 1 ? 20 : 300);
  c->taps = bits >> 3 & 1 ? 4 : (int)draw(random, 2, 8);
  c->extra_columns += c->speculative && bits >> 4 & 1 ? c->tokens : 0;
  c->x = bits >> 5 & 1 ? c->x : c->ragged ? TRANSPOSED : (layout)draw(random, CROPPED, SHIFTED);
  c->in_place = bits >> 6 & 1;
  c->int64 = bits >> 7 & 1;
  c->no_state = !resumes && (bits >> 8 & 3) == 0;
  c->some_history = !resumes && (bits >> 8 & 3) == 1;
  c->no_state_out = !c->no_state && (bits >> 10 & 3) == 0;
  if (!resumes && (bits >> 12 & 3) == 0) {
    c->sequence_ids = true;
    c->ragged = c->slots = c->choices = c->some_history = false;
  }
}

Test(conv1d, random_shapes_strides_and_options) {
  for (uint64_t seed = 1; seed <= 1000; seed++) {
    uint64_t random = seed << 32;
    const uint64_t bits = mix(seed);
    conv1d_case c = {.rows = draw(&random, 1, 20),
                     .no_bias = bits & 1,
                     .no_activation = bits >> 1 & 1,
                     .in_place = bits >> 2 & 3,
                     .keep_padding = bits >> 4 & 1,
                     .slots = bits >> 5 & 1,
                     .choices = (bits >> 6 & 3) == 0,
                     .ragged = (bits >> 8 & 3) == 0,
                     .bad_indices = bits >> 10 & 1,
                     .history_first = (bits >> 11 & 3) == 1,
                     .ring = (bits >> 11 & 3) == 2,
                     .speculative = (bits >> 11 & 3) == 3};
    c.channels = draw(&random, 1, 40) * (bits >> 13 & 3 ? 8 : 1);
    c.tokens = (int)draw(&random, 0, 5);
    c.taps = (int)draw(&random, 2, 4);
    c.extra_columns = (int)draw(&random, 0, 6);
    c.x_dtype = (convstep_dtype)draw(&random, CONVSTEP_BF16, CONVSTEP_F32);
    c.state_dtype = bits >> 15 & 1 ? c.x_dtype : (convstep_dtype)draw(&random, CONVSTEP_BF16, CONVSTEP_F32);
    c.weight_dtype = (convstep_dtype)draw(&random, CONVSTEP_BF16, CONVSTEP_F32);
    c.x = bits >> 16 & 1 ? CHANNELS_LAST : (layout)draw(&random, DENSE, PAGED);
    c.state = (layout)draw(&random, DENSE, bits >> 17 & 1 ? CHANNELS_LAST : PAGED);
    c.weight = bits >> 18 & 1 ? DENSE : (layout)draw(&random, DENSE, PAGED);
    if (seed > 500)
      make_prompt(&c, &random);
    char label[32];
    (void)snprintf(label, sizeof label, "seed %d", (int)seed);
    check_everywhere(conv1d_trial(&c), false, label);
  }
}

Test(conv1d, packed_rows_may_come_in_any_order) {
  static const int32_t offsets[] = {200, 400, -1, 0, 150, 150, 200};
  for (int i = 0; i < 8; i++) {
    const int longest = i / 4 ? 4000 : 300; /* which sizes x, and so decides for or against CUDA's bundles */
    trial t = conv1d_trial(&(conv1d_case){CS_COUNT(offsets) - 1, 8, longest, .ragged = true,
                                          .in_place = i % 2, .x = i / 2 % 2 ? TRANSPOSED : DENSE});
    cr_assert_geq(t.args.conv1d.x.shape[0], 400);
    memcpy(t.args.conv1d.token_offsets.data, offsets, sizeof offsets);
    check_everywhere(t, false, "out of order");
  }
}

Test(conv1d, the_carry_keeps_denormals_and_nan_payloads) {
  for (int i = 0; i < 4; i++) {
    trial t =
        conv1d_trial(&(conv1d_case){256, 256, .state_dtype = i % 2 ? CONVSTEP_F16 : CONVSTEP_BF16,
                                    .x_dtype = i % 2 ? CONVSTEP_F16 : CONVSTEP_BF16, .extra_columns = i / 2});
    for (int64_t at = 0; at < count_elements(&t.args.conv1d.state); at++)
      *(uint16_t *)element_at(&t.args.conv1d.x, at % (1 << 16)) =
          *(uint16_t *)element_at(&t.args.conv1d.state, at) = (uint16_t)at;
    sample want = expect(&t), got;
    EACH_KERNEL(k, CONVSTEP_CONV1D) {
      cr_assert(sample_on(k, &t, &want, &got, "all patterns"));
      cr_expect(compare(&got, &want).carry_exact, "case %d on %s", i, k->name);
      sample_free(&got);
    }
    sample_free(&want);
    trial_free(&t);
  }
}

/* Sets every element to `values[its index in the last dimension]`. */
static void set_columns(const convstep_tensor *view, const float *values) {
  for (int64_t i = 0; i < count_elements(view); i++)
    cs_store(element_at(view, i), view->dtype, 0,
             values[view->rank == 3 || view->shape[1] == 4 ? i % view->shape[view->rank - 1] : 0]);
}

static void expect_everywhere(trial t, float value) {
  sample windows = expect(&t), got;
  EACH_KERNEL(k, CONVSTEP_CONV1D) {
    cr_assert(sample_on(k, &t, &windows, &got, "constant"));
    for (int64_t i = 0; i < got.value_count; i++)
      cr_assert_eq(got.values[i], value, "%s gives %g", k->name, got.values[i]);
    sample_free(&got);
  }
  sample_free(&windows);
  trial_free(&t);
}

Test(conv1d, silu_of_a_huge_negative_number_is_zero) {
  trial t = conv1d_trial(&(conv1d_case){2, 67, .no_bias = true});
  set_columns(&t.args.conv1d.weight, (float[]){0, 0, 0, 1});
  set_columns(&t.args.conv1d.x, (float[]){-3e38F});
  expect_everywhere(t, 0);
}

Test(conv1d, neither_products_nor_fp32_weights_are_rounded) {
  for (int i = 0; i < 2; i++) {
    const float step = i ? 0x1p-12F : 0x1p-7F;
    trial t = conv1d_trial(&(conv1d_case){2, 64, .no_bias = true, .no_activation = true,
                                          .weight_dtype = i ? CONVSTEP_F32 : CONVSTEP_BF16});
    set_columns(&t.args.conv1d.weight, (float[]){1 + step, -1, -step, 0});
    set_columns(&t.args.conv1d.state, (float[]){1 + 0x1p-7F, 1 + 0x1p-7F, 1});
    expect_everywhere(t, step * 0x1p-7F);
  }
}

/* Dense rows in one call, against a planar pool that takes one row and one token at a time. */
Test(conv1d, a_row_does_not_depend_on_batch_layout_or_grouping) {
  enum { ROWS = 3, TOKENS = 75 };
  trial together = conv1d_trial(&(conv1d_case){ROWS, 136, TOKENS, .in_place = true});
  sample windows = expect(&together), whole;
  EACH_KERNEL(k, CONVSTEP_CONV1D) {
    cr_assert(sample_on(k, &together, &windows, &whole, "together"));
    for (layout pool = DENSE; pool <= CHANNELS_LAST; pool++) {
      trial t = conv1d_trial(
          &(conv1d_case){ROWS, 136, TOKENS, .in_place = true, .x = CHANNELS_LAST, .state = pool});
      staged s;
      must(stage(k->context, &t, &s));
      for (int i = 0; i < ROWS * TOKENS; i++) {
        convstep_conv1d_args a = s.args.conv1d;
        a.x = a.y = slice(slice(a.x, 0, i % ROWS, 1), 2, i / ROWS, 1);
        a.state = a.state_out = slice(a.state, 0, i % ROWS, 1);
        must(convstep_conv1d_step(k->context, &a));
      }
      fetch(&s, false);
      sample got = observe(&t, &windows);
      cr_expect(same_bits(&got, &whole), "layout %d on %s", pool, k->name);
      sample_free(&got);
      unstage(&s);
      trial_free(&t);
    }
    sample_free(&whole);
  }
  sample_free(&windows);
  trial_free(&together);
}
