/* Results worked out from the header's words. Core resolves the options for the reference and the kernels
 * alike, so comparing those two cannot show that it resolves them wrongly. */
#include "element.h"
#include "kernels.h"

static void set(const convstep_tensor *view, int count, const float *values) {
  for (int i = 0; i < count; i++)
    if (view->dtype == CONVSTEP_I32)
      *(int32_t *)element_at(view, i) = (int32_t)values[i];
    else
      cs_store(element_at(view, i), view->dtype, 0, values[i]);
}

static void expect_values(const convstep_tensor *view, int count, const float *values, const char *label) {
  for (int i = 0; i < count; i++) {
    const float got = cs_load(element_at(view, i), view->dtype, 0);
    cr_expect_eq(got, values[i], "%s: element %d is %g, expected %g", label, i, got, values[i]);
  }
}

static void run_reference(trial *t) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_REFERENCE, NULL, 0);
  must(run_trial(context, t));
  convstep_context_destroy(context);
}

enum { NULL_SLOT = 1, SLOTS = 4 };

/* One row in place. Slot 0 holds 1 2 3 4 5, the tokens are 6 and 7, and a y's digits are its window. */
static const struct {
  const char *label;
  conv1d_case c;
  float index, y[2], state[5];
} rows[] = {{"history last", {0}, 0, {456, 567}, {3, 4, 5, 6, 7}},
            {"history first", {.history_first = true}, 0, {126, 267}, {6, 7, 3, 4, 5}},
            {"ring", {.ring = true}, 2, {126, 267}, {1, 2, 6, 7, 5}},
            {"ring, reading round its end", {.ring = true}, 6, {516, 167}, {1, 6, 7, 4, 5}},
            {"ring, writing round its end", {.ring = true}, 4, {346, 467}, {7, 2, 3, 4, 6}},
            {"one accepted", {.speculative = true}, 1, {126, 267}, {2, 6, 7, 4, 5}},
            {"the most accepted", {.speculative = true}, 4, {456, 567}, {5, 6, 7, 4, 5}},
            {"too many accepted", {.speculative = true}, 5, {0, 0}, {1, 2, 3, 4, 5}},
            {"none accepted", {.speculative = true}, 0, {0, 0}, {1, 2, 3, 4, 5}},
            {"slot 0", {.slots = true}, 0, {456, 567}, {3, 4, 5, 6, 7}},
            {"the null slot", {.slots = true}, NULL_SLOT, {0, 0}, {1, 2, 3, 4, 5}},
            {"one slot too far", {.slots = true}, SLOTS, {0, 0}, {1, 2, 3, 4, 5}},
            {"padding kept", {.slots = true, .keep_padding = true}, -1, {6, 7}, {1, 2, 3, 4, 5}}};

Test(worked_examples, conv1d_windows_rings_speculation_and_padding) {
  for (int i = 0; i < CS_COUNT(rows); i++) {
    conv1d_case c = rows[i].c;
    c.rows = c.channels = 1;
    c.tokens = 2;
    c.taps = c.extra_columns = 3;
    c.x_dtype = CONVSTEP_F32;
    c.no_bias = c.no_activation = c.in_place = true;
    trial t = conv1d_trial(&c);
    convstep_conv1d_args *a = &t.args.conv1d;
    const convstep_tensor slot = slice(a->state, 0, 0, 1);
    cr_assert(!c.slots || a->state.shape[0] == SLOTS);
    a->has_null_slot = true;
    a->null_slot = NULL_SLOT;
    set(&a->x, 2, (float[]){6, 7});
    set(&slot, 5, (float[]){1, 2, 3, 4, 5});
    set(&a->weight, 3, (float[]){100, 10, 1});
    if (c.ring || c.speculative || c.slots)
      set(c.ring ? &a->ring_positions : c.slots ? &a->slots : &a->accepted_tokens, 1, &rows[i].index);
    run_reference(&t);
    expect_values(&a->y, 2, rows[i].y, rows[i].label);
    expect_values(&slot, 5, rows[i].state, rows[i].label);
    trial_free(&t);
  }
}

/* One pixel. The cache holds 1 and 2 as far as it goes, x is 3, and y's digits are the stream. */
Test(worked_examples, conv3d_history_and_padding) {
  const struct {
    const char *label;
    int missing_frames;
    convstep_fill history, padding;
    float y, carry[2];
  } pixels[] = {{"a full cache", 0, CONVSTEP_FILL_REPLICATE, CONVSTEP_FILL_ZEROS, 123, {2, 3}},
                {"one zero frame", 1, CONVSTEP_FILL_ZEROS, CONVSTEP_FILL_ZEROS, 13, {1, 3}},
                {"two zero frames", 2, CONVSTEP_FILL_ZEROS, CONVSTEP_FILL_ZEROS, 3, {0, 3}},
                {"the cache copied", 1, CONVSTEP_FILL_REPLICATE, CONVSTEP_FILL_ZEROS, 113, {1, 3}},
                {"x copied", 2, CONVSTEP_FILL_REPLICATE, CONVSTEP_FILL_ZEROS, 333, {3, 3}},
                {"the pixel copied", 0, CONVSTEP_FILL_ZEROS, CONVSTEP_FILL_REPLICATE, 1123, {2, 3}}};
  for (int i = 0; i < CS_COUNT(pixels); i++) {
    trial t = conv3d_trial(&(conv3d_case){1, 1, 1, 1, 1, 1, CONVSTEP_F16, pixels[i].missing_frames,
                                          pixels[i].history, pixels[i].padding, .no_bias = true});
    const convstep_conv3d_args *a = &t.args.conv3d;
    set(&a->x, 1, (float[]){3});
    set(&a->cache, 2 - pixels[i].missing_frames, (float[]){1, 2});
    set(&a->weight, 27, (float[27]){[0] = 1000, [4] = 100, [13] = 10, [22] = 1});
    run_reference(&t);
    expect_values(&a->y, 1, &pixels[i].y, pixels[i].label);
    expect_values(&a->cache_out, 2, pixels[i].carry, pixels[i].label);
    trial_free(&t);
  }
}

/* The frame is 1 2 3 / 4 5 6 / 7 8 9, and y = 10 * (the pixel above left) + (the pixel below right). */
Test(worked_examples, conv3d_padding_of_each_axis) {
  const struct {
    const char *label;
    convstep_fill rows, columns;
    int height, width;
    float y[9];
  } frames[] = {
      {"reflect", CONVSTEP_FILL_REFLECT, CONVSTEP_FILL_REFLECT, 3, 3, {55, 46, 55, 28, 19, 28, 55, 46, 55}},
      {"none", CONVSTEP_FILL_NONE, CONVSTEP_FILL_NONE, 1, 1, {19}},
      {"columns alone", CONVSTEP_FILL_NONE, CONVSTEP_FILL_REPLICATE, 1, 3, {18, 19, 29}},
      {"zeros at the sides",
       CONVSTEP_FILL_REPLICATE,
       CONVSTEP_FILL_ZEROS,
       3,
       3,
       {5, 16, 20, 8, 19, 20, 8, 49, 50}}};
  for (int i = 0; i < CS_COUNT(frames); i++) {
    trial t = conv3d_trial(&(conv3d_case){
        1, 1, 1, 1, frames[i].height, frames[i].width, .padding = frames[i].rows, .no_bias = true,
        .has_column_padding = true, .column_padding = frames[i].columns, .per_frame = true});
    const convstep_conv3d_args *a = &t.args.conv3d;
    set(&a->x, 9, (float[]){1, 2, 3, 4, 5, 6, 7, 8, 9});
    set(&a->weight, 9, (float[9]){[0] = 10, [8] = 1});
    run_reference(&t);
    expect_values(&a->y, frames[i].height * frames[i].width, frames[i].y, frames[i].label);
    trial_free(&t);
  }
}
