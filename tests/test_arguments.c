/* Bad input gets a status and a message that names it, and nothing is written. */
#include <math.h>
#include <string.h>

#include "internal.h"
#include "kernels.h"

static void expect_refusal(const staged *s, const trial *original, const step_args *args,
                           convstep_status status, const char *message) {
  const convstep_status got = run_step(s->context, original->operation, args);
  cr_expect_eq(got, status, "'%s': status %d", message, got);
  cr_expect(strstr(convstep_last_error(), message), "'%s' is not in '%s'", message, convstep_last_error());
  fetch(s, true);
  for (int b = 0; b < original->block_count; b++)
    cr_expect(memcmp(original->blocks[b].data, s->source->blocks[b].data, original->blocks[b].bytes) == 0,
              "'%s' wrote", message);
}

/* Spoils a fresh copy `a` of the staged arguments. */
#define REFUSED(member, change, status, message)                                                             \
  do {                                                                                                       \
    step_args args = s->args;                                                                                \
    __typeof__(args.member) *a = &args.member;                                                               \
    (change);                                                                                                \
    expect_refusal(s, original, &args, CONVSTEP_ERROR_##status, message);                                    \
  } while (0)

static void on_each_backend(trial original, void (*spoil)(const staged *, const trial *)) {
  for (convstep_backend backend = CONVSTEP_BACKEND_CUDA; backend <= CONVSTEP_BACKEND_CPU; backend++) {
    convstep_context *context = open_context(backend, NULL, 0);
    if (!context)
      continue;
    trial t = trial_clone(&original);
    staged s;
    must(stage(context, &t, &s));
    spoil(&s, &original);
    unstage(&s);
    trial_free(&t);
    convstep_context_destroy(context);
  }
  trial_free(&original);
}

static void spoil_conv3d(const staged *s, const trial *original) {
  const convstep_packed_weight blank = {0};
  REFUSED(conv3d, a->struct_size = 0, ARGUMENT, "args.struct_size is 0");
  REFUSED(conv3d, a->x.data = NULL, ARGUMENT, "x points to null");
  REFUSED(conv3d, a->y = (convstep_tensor){0}, ARGUMENT, "y is missing");
  REFUSED(conv3d, a->bias.data = (char *)a->bias.data + 1, ARGUMENT, "bias starts at");
  REFUSED(conv3d, a->padding = 7, ARGUMENT, "padding is 7");
  REFUSED(conv3d, a->column_padding = 4, ARGUMENT, "column_padding is 4");
  REFUSED(conv3d, a->column_padding = CONVSTEP_FILL_NONE, ARGUMENT, "has_column_padding is not");
  REFUSED(conv3d, a->history = CONVSTEP_FILL_REFLECT, ARGUMENT, "history is 2");
  REFUSED(conv3d, (a->padding = CONVSTEP_FILL_REFLECT, a->x.shape[3] = 1), SHAPE,
          "H = 1, expected at least 2");
  REFUSED(conv3d, (a->padding = CONVSTEP_FILL_NONE, a->x.shape[4] = 2), SHAPE, "W = 2, expected at least 3");
  REFUSED(conv3d, a->padding = CONVSTEP_FILL_NONE, SHAPE, "less x's border = (2, 8, 2, 2, 6)");
  REFUSED(conv3d, a->weight.shape[2] = 1, ARGUMENT, "cache is given, but");
  REFUSED(conv3d, a->history = -1, ARGUMENT, "history is -1");
  REFUSED(conv3d, a->math = 2, ARGUMENT, "math is 2");
  REFUSED(conv3d, a->packed_weight = &blank, ARGUMENT, "both given");
  REFUSED(conv3d, (a->packed_weight = &blank, a->weight = (convstep_tensor){0}), ARGUMENT,
          "packed_weight was not filled");
  REFUSED(conv3d, a->x.dtype = CONVSTEP_F32, DTYPE, "weight is bf16, expected fp32");
  REFUSED(conv3d, a->weight.dtype = CONVSTEP_F32, DTYPE, "weight is fp32, expected bf16");
  REFUSED(conv3d,
          (a->x.dtype = a->cache.dtype = a->cache_out.dtype = CONVSTEP_F16, a->weight.dtype = CONVSTEP_F32),
          DTYPE, "bias is bf16, expected fp32");
  REFUSED(conv3d, a->cache.dtype = CONVSTEP_F16, DTYPE, "cache is fp16, expected bf16");
  REFUSED(conv3d, a->y.dtype = CONVSTEP_F32, DTYPE, "y is fp32, expected bf16");
  REFUSED(conv3d, a->weight.dtype = 9, DTYPE, "weight has dtype 9");
  REFUSED(conv3d, a->x.rank = 4, SHAPE, "x has shape (2, 8, 2, 4), expected (B, Cin, Tc, H, W)");
  REFUSED(conv3d, a->x.rank = 6, SHAPE, "x has rank 6");
  REFUSED(conv3d, a->x.shape[2] = 0, SHAPE, "x has no frames");
  REFUSED(conv3d, a->x.shape[3] = -4, SHAPE, "x has shape (2, 8, 2, -4, 8)");
  REFUSED(conv3d, a->cache.shape[2] = 3, SHAPE, "cache has 3 frames");
  REFUSED(conv3d, a->weight.shape[1] = 7, SHAPE,
          "weight has shape (8, 7, 3, 3, 3), expected (Cout, Cin, 3, 3, 3) = (*, 8, 3, 3, 3)");
  REFUSED(conv3d, a->residual.shape[4] = 7, SHAPE, "residual has shape");
  REFUSED(conv3d, a->cache_out.shape[2] = 1, SHAPE, "cache_out has shape");
  REFUSED(conv3d, a->x.shape[1] = CONVSTEP_MAX_CHANNELS + 1, SHAPE, "x has 65537 channels");
  REFUSED(conv3d, a->x.shape[0] = a->x.shape[3] = a->x.shape[4] = CONVSTEP_MAX_SIZE, SHAPE,
          "more than 2^40 elements");
  REFUSED(conv3d, a->x.strides[1] = INT64_MAX, SHAPE, "spans more than 2^40");
  REFUSED(conv3d, a->x.strides[0] = INT64_MIN, SHAPE, "spans more than 2^40");
  REFUSED(conv3d, a->y.data = a->x.data, OVERLAP, "y overlaps x");
  REFUSED(conv3d, a->cache_out = a->cache, OVERLAP, "cache_out overlaps cache");
  REFUSED(conv3d, a->residual.data = (char *)a->y.data + 2, OVERLAP,
          "y overlaps residual without being the very same view");
  REFUSED(conv3d, a->y.strides[3] = 0, OVERLAP, "y is an output, but its strides");
  REFUSED(conv3d, a->workspace = a->x.data, OVERLAP, "workspace overlaps x");
  REFUSED(conv3d, a->workspace = NULL, ARGUMENT, "workspace points to null");
  REFUSED(conv3d, a->workspace_bytes--, WORKSPACE, "workspace has");
}

Test(arguments, conv3d) {
  on_each_backend(conv3d_trial(&(conv3d_case){2, 8, 8, 2, 4, 8, .with_residual = true}), spoil_conv3d);
}

static void spoil_conv1d(const staged *s, const trial *original) {
  REFUSED(conv1d, a->activation = 5, ARGUMENT, "activation is 5");
  REFUSED(conv1d, a->state = a->state_out = (convstep_tensor){0}, ARGUMENT, "slots needs state or state_out");
  REFUSED(conv1d, (a->state = (convstep_tensor){0}, a->has_history = a->slots), ARGUMENT,
          "state is missing, and has_history needs it");
  REFUSED(conv1d, (a->state = (convstep_tensor){0}, a->ring_positions = a->slots), ARGUMENT,
          "state is missing, and ring_positions needs it");
  REFUSED(conv1d, a->has_history = a->ring_positions = a->slots, ARGUMENT,
          "has_history cannot go with ring_positions");
  REFUSED(conv1d, a->sequence_ids = a->slots, ARGUMENT, "sequence_ids cannot go with a state");
  REFUSED(conv1d, (a->sequence_ids = a->slots, a->slots = a->state = a->state_out = (convstep_tensor){0}),
          SHAPE, "sequence_ids needs an x of (B, D, T)");
  REFUSED(conv1d, (a->state = (convstep_tensor){0}, a->state_out.shape[2] = 2), SHAPE,
          "state_out has 2 columns");
  REFUSED(conv1d, a->slots.dtype = CONVSTEP_BOOL, DTYPE, "slots is bool, expected int32 or int64");
  REFUSED(conv1d, a->accepted_tokens = a->slots, ARGUMENT, "accepted_tokens needs window");
  REFUSED(conv1d, (a->ring_positions = a->slots, a->window = CONVSTEP_WINDOW_FIRST), ARGUMENT,
          "ring_positions needs window");
  REFUSED(conv1d, a->slots.dtype = CONVSTEP_F32, DTYPE, "slots is fp32, expected int32");
  REFUSED(conv1d, a->state_out.dtype = CONVSTEP_F16, DTYPE, "state_out is fp16, expected bf16");
  REFUSED(conv1d, a->slots.shape[0] = 3, SHAPE, "slots has shape (3), expected (B) = (4)");
  REFUSED(conv1d, a->read_choice = a->slots, SHAPE, "slots is no table");
  REFUSED(conv1d, a->state.shape[2] = 2, SHAPE, "state has 2 columns, expected at least W - 1 = 3");
  REFUSED(conv1d, a->weight.shape[1] = 9, SHAPE, "weight has W = 9");
  REFUSED(conv1d, a->bias.shape[0] = 15, SHAPE, "bias has shape (15)");
  REFUSED(conv1d, (a->slots = (convstep_tensor){0}, a->state.shape[0] = a->state_out.shape[0] = 3), SHAPE,
          "state has 3 slots");
  REFUSED(conv1d, a->y.data = (char *)a->x.data + 32, OVERLAP, "y overlaps x without");
  REFUSED(conv1d, a->weight.data = a->state.data, OVERLAP, "state_out overlaps weight");
}

Test(arguments, conv1d) {
  on_each_backend(conv1d_trial(&(conv1d_case){4, 16, .in_place = true, .slots = true}), spoil_conv1d);
}

static void spoil_norm(const staged *s, const trial *original) {
  REFUSED(norm, a->gamma.shape[0] = 7, SHAPE, "gamma has shape (7)");
  REFUSED(norm, a->epsilon = 1, ARGUMENT, "has_epsilon is not");
  REFUSED(norm, (a->has_epsilon = true, a->epsilon = -1), ARGUMENT, "epsilon is -1");
  REFUSED(norm, (a->beta = a->gamma, a->beta.data = a->y.data), OVERLAP, "y overlaps beta");
  REFUSED(norm, a->y.dtype = CONVSTEP_F16, DTYPE, "y is fp16");
  REFUSED(norm, a->y.data = (char *)a->x.data + 2, OVERLAP, "y overlaps x");
}

Test(arguments, norm_silu) { on_each_backend(norm_trial(&(norm_case){1, 8, 1, 2, 3}), spoil_norm); }

static const norm_case modulated = {2,
                                    8,
                                    3,
                                    2,
                                    4,
                                    .parameters = FOR_EACH_SAMPLE,
                                    .groups = 2,
                                    .scale_frames = 3,
                                    .scale_height = 1,
                                    .scale_width = 2};

static void spoil_group_norm(const staged *s, const trial *original) {
  REFUSED(group_norm, a->struct_size -= 8, ARGUMENT, "args.struct_size is");
  REFUSED(group_norm, a->groups = 0, SHAPE, "groups is 0");
  REFUSED(group_norm, a->groups = 3, SHAPE, "groups is 3, expected a divisor of x's 8 channels");
  REFUSED(group_norm, a->epsilon = INFINITY, ARGUMENT, "epsilon is inf");
  REFUSED(group_norm, a->activation = 2, ARGUMENT, "activation is 2");
  REFUSED(group_norm, a->beta.shape[0] = 1, SHAPE, "beta has shape (1, 8), expected (B, C) = (2, 8)");
  REFUSED(group_norm, a->shift = (convstep_tensor){0}, ARGUMENT, "scale is given without shift");
  REFUSED(group_norm, a->scale.shape[2] = 2, SHAPE, "expected (B, C, T or 1, h, w)");
  REFUSED(group_norm, a->scale.shape[3] = 0, SHAPE, "scale has frames of 0 x 2");
  REFUSED(group_norm, a->shift.shape[4] = 1, SHAPE, "expected that of scale");
  REFUSED(group_norm, a->y.data = (char *)a->x.data + 2, OVERLAP, "y overlaps x without");
  REFUSED(group_norm, a->shift = a->scale = a->y, OVERLAP, "y overlaps scale");
  REFUSED(group_norm, a->workspace_bytes--, WORKSPACE, "workspace has");
  REFUSED(group_norm, a->workspace = NULL, ARGUMENT, "workspace points to null");
  REFUSED(group_norm, a->workspace = a->x.data, OVERLAP, "workspace overlaps");
}

Test(arguments, group_norm_silu) { on_each_backend(norm_trial(&modulated), spoil_group_norm); }

/* Each tensor in turn points to null, has a type of the other kind, or has one more dimension. */
static void spoil_each_tensor(const staged *s, const trial *original) {
  step_args args = s->args;
  convstep_tensor *views[MAX_TENSORS];
  for (int i = tensors_of(original->operation, &args, views) - 1; i >= 0; i--) {
    convstep_tensor *view = views[i];
    if (view->rank == 0)
      continue;
    view->data = NULL;
    expect_refusal(s, original, &args, CONVSTEP_ERROR_ARGUMENT, "points to null");
    args = s->args;
    view->dtype = view->dtype == CONVSTEP_I32 ? CONVSTEP_F32 : CONVSTEP_I32;
    expect_refusal(s, original, &args, CONVSTEP_ERROR_DTYPE, "expected");
    args = s->args;
    if (view->rank < CONVSTEP_MAX_RANK)
      view->shape[view->rank] = 1;
    view->rank++;
    expect_refusal(s, original, &args, CONVSTEP_ERROR_SHAPE, "expected");
    args = s->args;
  }
}

Test(arguments, no_tensor_goes_unchecked) {
  on_each_backend(conv3d_trial(&(conv3d_case){2, 8, 8, 2, 4, 8, .with_residual = true}), spoil_each_tensor);
  on_each_backend(conv1d_trial(&(conv1d_case){4, 16, 2, .choices = true, .ring = true}), spoil_each_tensor);
  on_each_backend(conv1d_trial(&(conv1d_case){4, 16, 2, .ragged = true, .speculative = true}),
                  spoil_each_tensor);
  on_each_backend(conv1d_trial(&(conv1d_case){4, 16, 2, .sequence_ids = true}), spoil_each_tensor);
  on_each_backend(norm_trial(&(norm_case){1, 8, 1, 2, 3, .parameters = GAMMA_AND_BETA}), spoil_each_tensor);
  on_each_backend(norm_trial(&modulated), spoil_each_tensor);
}

static void spoil_packing(const staged *s, const trial *original) {
  convstep_packed_weight packed;
  convstep_conv3d_pack_args a = {sizeof a, s->args.conv3d.weight, .buffer = s->args.conv3d.workspace};
  must(convstep_conv3d_pack_size(s->context, &a, &a.buffer_bytes));
  a.buffer_bytes--;
  cr_expect_eq(convstep_conv3d_pack(s->context, &a, &packed), CONVSTEP_ERROR_WORKSPACE);
  a.buffer_bytes++;
  a.buffer = a.weight.data;
  cr_expect_eq(convstep_conv3d_pack(s->context, &a, &packed), CONVSTEP_ERROR_OVERLAP);
  a.buffer = NULL;
  cr_expect_eq(convstep_conv3d_pack(s->context, &a, &packed), CONVSTEP_ERROR_ARGUMENT);
  a.weight.shape[4] = 2;
  cr_expect_eq(convstep_conv3d_pack(s->context, &a, &packed), CONVSTEP_ERROR_SHAPE);
}

Test(arguments, packing) { on_each_backend(conv3d_trial(&(conv3d_case){1, 8, 8, 1, 4, 4}), spoil_packing); }

Test(arguments, disjoint_slices_of_one_buffer_are_fine) {
  trial t = conv3d_trial(&(conv3d_case){2, 8, 8, 5, 4, 8, .missing_frames = 2, .data = INTEGERS});
  convstep_conv3d_args *a = &t.args.conv3d;
  a->y = slice(a->x, 2, 0, 1);
  a->cache_out = slice(a->x, 2, 2, 2);
  a->x = slice(a->x, 2, 1, 1);
  check_everywhere(t, true, "slices");
}

/* Random views of one small buffer, against marking each of their bytes. */
Test(arguments, overlap_is_refused_exactly_where_elements_are_shared) {
  enum { BYTES = 4096 };
  static _Alignas(4) char buffer[BYTES];
  convstep_context *context = open_context(CONVSTEP_BACKEND_REFERENCE, NULL, 1);
  trial t = conv1d_trial(&(conv1d_case){3, 4, 2});
  int refused = 0;
  for (uint64_t seed = 0, random = 0; seed < 4000; seed++) {
    convstep_conv1d_args a = t.args.conv1d;
    a.x.dtype = seed % 2 ? CONVSTEP_F32 : CONVSTEP_BF16;
    a.y.dtype = seed % 4 ? a.x.dtype : CONVSTEP_F32;
    char owners[BYTES] = {0};
    bool shared = false;
    for (int owner = 1; owner <= 2; owner++) {
      convstep_tensor *view = owner == 1 ? &a.x : &a.y;
      const int size = cs_dtype_bytes(view->dtype);
      view->data = buffer + BYTES / 2 + draw(&random, 0, 20) * size;
      for (int64_t i = 2, span = 0; i >= 0; span += llabs(view->strides[i]) * (view->shape[i] - 1), i--)
        view->strides[i] = (span + draw(&random, 1, 9)) * (draw(&random, 0, 3) ? 1 : -1);
      for (int64_t i = 0; i < count_elements(view) * size; i++) {
        char *mark = owners + ((char *)element_at(view, i / size) - buffer) + i % size;
        shared = shared || *mark;
        *mark = 1;
      }
    }
    const bool is_same_view = a.x.data == a.y.data && a.x.dtype == a.y.dtype &&
                              memcmp(a.x.strides, a.y.strides, sizeof a.x.strides) == 0;
    const convstep_status status = convstep_conv1d_step(context, &a);
    cr_assert_eq(status, shared && !is_same_view ? CONVSTEP_ERROR_OVERLAP : CONVSTEP_OK, "seed %d",
                 (int)seed);
    refused += shared;
  }
  cr_expect(refused > 400 && refused < 3600, "%d refused", refused);
  trial_free(&t);
  convstep_context_destroy(context);
}

Test(arguments, views_are_made_channels_last_and_sliced) {
  uint16_t clip[2][4][5][6][3];
  const convstep_tensor whole = convstep_channels_last(clip, CONVSTEP_BF16, 5, (int64_t[]){2, 3, 4, 5, 6});
  const convstep_tensor frames = convstep_slice(whole, 2, 1, 2);
  cr_expect_eq(element_at(&whole, 1), &clip[0][0][0][1][0]);
  cr_expect_eq(frames.data, clip[0][1]);
  cr_expect_eq(element_at(&frames, count_elements(&frames) - 1), &clip[1][2][4][5][2]);
  cr_expect_eq(convstep_slice(whole, 2, 3, 2).shape[2], -1);
  cr_expect_eq(convstep_slice(whole, 2, -1, 1).shape[2], -1);
  cr_expect_eq(convstep_slice(whole, 5, 0, 1).shape[0], -1);
  cr_expect_eq(convstep_slice((convstep_tensor){0}, 2, 0, 1).rank, 0);
}

Test(arguments, a_weight_packed_on_another_device_is_refused) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_AUTO, NULL, 0);
  trial t = conv3d_trial(&(conv3d_case){1, 8, 8, 1, 4, 8, .packed = true});
  staged s;
  must(stage(context, &t, &s));
  cs_move_packed_weight(&s.packed, s.packed_buffer, 1);
  cr_expect_eq(convstep_conv3d_step(context, &s.args.conv3d), CONVSTEP_ERROR_ARGUMENT);
  cr_expect(strstr(convstep_last_error(), "packed_weight is on CUDA device 1, expected device 0"));
  unstage(&s);
  trial_free(&t);
  convstep_context_destroy(context);
}

Test(arguments, an_empty_batch_needs_no_memory) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_AUTO, NULL, 0);
  const convstep_conv3d_args a = {
      sizeof a, .x = convstep_dense(NULL, CONVSTEP_BF16, 5, (int64_t[]){0, 1, 1, 4, 4}),
      .weight = convstep_dense(NULL, CONVSTEP_BF16, 5, (int64_t[]){1, 1, 3, 3, 3}),
      .y = convstep_dense(NULL, CONVSTEP_BF16, 5, (int64_t[]){0, 1, 1, 4, 4})};
  convstep_plan plan = {sizeof plan};
  cr_expect_eq(convstep_conv3d_plan(context, &a, &plan), CONVSTEP_OK);
  cr_expect_eq(plan.workspace_bytes, 0);
  convstep_context_destroy(context);
}

Test(arguments, a_newer_callers_struct_works_until_it_sets_a_new_field) {
  trial t = conv1d_trial(&(conv1d_case){2, 8});
  convstep_context *context = open_context(CONVSTEP_BACKEND_CPU, NULL, 0);
  struct {
    convstep_conv1d_args known;
    int64_t added;
  } newer = {t.args.conv1d, 0};
  newer.known.struct_size = sizeof newer;
  cr_expect_eq(convstep_conv1d_step(context, &newer.known), CONVSTEP_OK);
  newer.added = 1;
  cr_expect_eq(convstep_conv1d_step(context, &newer.known), CONVSTEP_ERROR_ARGUMENT);
  cr_expect_eq(convstep_conv1d_step(context, NULL), CONVSTEP_ERROR_ARGUMENT);
  cr_expect_eq(convstep_conv1d_step(NULL, &t.args.conv1d), CONVSTEP_ERROR_ARGUMENT);
  convstep_context_destroy(context);
  trial_free(&t);
}

Test(arguments, a_weight_packed_elsewhere_is_refused) {
  trial t = conv3d_trial(&(conv3d_case){1, 8, 8, 1, 4, 4, .packed = true});
  convstep_context *reference = open_context(CONVSTEP_BACKEND_REFERENCE, NULL, 0),
                   *cpu = open_context(CONVSTEP_BACKEND_CPU, NULL, 0);
  staged s;
  must(stage(reference, &t, &s));
  cr_expect_eq(convstep_conv3d_step(reference, &s.args.conv3d), CONVSTEP_OK);
  cr_expect_eq(convstep_conv3d_step(cpu, &s.args.conv3d), CONVSTEP_ERROR_UNSUPPORTED);
  cr_expect(strstr(convstep_last_error(), "packed for another"));
  unstage(&s);
  convstep_context_destroy(reference);
  convstep_context_destroy(cpu);
  trial_free(&t);
}

Test(arguments, host_memory_on_cuda_is_refused_or_works) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_CUDA, NULL, 0);
  if (!context)
    cr_skip_test("no CUDA device");
  trial t = conv1d_trial(&(conv1d_case){2, 8});
  const convstep_status status = convstep_conv1d_step(context, &t.args.conv1d);
  cr_expect(status == CONVSTEP_OK || strstr(convstep_last_error(), "x is in host memory"), "%s",
            convstep_last_error());
  cr_expect_eq(convstep_synchronize(context, NULL), CONVSTEP_OK);
  convstep_context_destroy(context);
  trial_free(&t);
}

Test(arguments, a_plan_holds_once_the_tensors_are_allocated) {
  EACH_KERNEL(k, CONVSTEP_CONV3D)
    for (uint64_t i = 0, random = 1; i < 300 && takes_every_step(k); i++) {
      int64_t in[] = {1, 16 * draw(&random, 4, 16), draw(&random, 1, 4), draw(&random, 224, 480),
                      8 * draw(&random, 28, 60)};
      const int64_t out[] = {1, 16 * draw(&random, 4, 16), in[2], in[3], in[4]};
      convstep_conv3d_args a = {
          sizeof a, .x = convstep_dense(NULL, CONVSTEP_BF16, 5, in),
          .weight = convstep_dense(NULL, CONVSTEP_BF16, 5, (int64_t[]){out[1], in[1], 3, 3, 3}),
          .y = convstep_dense(NULL, CONVSTEP_BF16, 5, out), .math = (convstep_math)(i % 2)};
      in[2] = 2;
      a.cache = a.cache_out = convstep_dense(NULL, CONVSTEP_BF16, 5, in);
      convstep_plan before = {sizeof before}, after = {sizeof after};
      must(convstep_conv3d_plan(k->context, &a, &before));
      _Alignas(16) char place;
      a.x.data = a.cache.data = a.weight.data = a.y.data = a.cache_out.data = &place;
      must(convstep_conv3d_plan(k->context, &a, &after));
      cr_assert_str_eq(before.kernel, after.kernel);
      cr_assert_eq(before.workspace_bytes, after.workspace_bytes, "%s", after.kernel);
    }
}

/* A plan reads no memory. Under UBSan, this shows that no pointer is stepped past the last address. */
Test(arguments, a_plan_takes_any_address) {
  convstep_conv3d_args a = {sizeof a,
                            .x = nowhere(5, (int64_t[]){1, 8, 1, 4, 4}),
                            .weight = nowhere(5, (int64_t[]){32, 8, 3, 3, 3}),
                            .bias = nowhere(1, (int64_t[]){32}),
                            .y = nowhere(5, (int64_t[]){1, 8, 1, 8, 8}),
                            .shuffle = {1, 2, 2}};
  a.weight.data = a.bias.data = a.y.data = (void *)(UINTPTR_MAX - 1);
  EACH_KERNEL(k, CONVSTEP_CONV3D) {
    convstep_plan plan = {sizeof plan};
    if (takes_every_step(k))
      cr_expect_eq(convstep_conv3d_plan(k->context, &a, &plan), CONVSTEP_OK, "%s", convstep_last_error());
  }
}

/* Asked before anything is allocated, for layers far larger than this machine could run. */
Test(arguments, workspace_stays_within_the_packed_weights_and_64_mb) {
  const int64_t layers[][6] = {{1, 96, 96, 4, 720, 1280},
                               {1, 1024, 8192, 1, 30, 53},
                               {2, 256, 128, 17, 7200, 12801},
                               {1, 65536, 8, 3, 64, 64}};
  EACH_KERNEL(k, CONVSTEP_CONV3D)
    for (int i = 0; i < 2 * CS_COUNT(layers) && takes_every_step(k); i++) {
      const int64_t *n = layers[i / 2];
      const convstep_conv3d_args a = {
          sizeof a, .x = convstep_dense(NULL, CONVSTEP_BF16, 5, (int64_t[]){n[0], n[1], n[3], n[4], n[5]}),
          .weight = convstep_dense(NULL, CONVSTEP_BF16, 5, (int64_t[]){n[2], n[1], 3, 3, 3}),
          .y = convstep_dense(NULL, CONVSTEP_BF16, 5, (int64_t[]){n[0], n[2], n[3], n[4], n[5]}),
          .math = i % 2};
      convstep_plan plan = {sizeof plan};
      size_t packed = 0;
      must(convstep_conv3d_plan(k->context, &a, &plan));
      must(convstep_conv3d_pack_size(
          k->context, &(convstep_conv3d_pack_args){sizeof(convstep_conv3d_pack_args), a.weight, a.math},
          &packed));
      cr_expect_leq(plan.workspace_bytes, packed + CONVSTEP_MAX_SCRATCH_BYTES, "layer %d on %s", i / 2,
                    k->name);
    }
}
