#include "verdict.h"

#include <math.h>
#include <stdlib.h>

#include "element.h"
#include "staging.h"

enum { WINDOW_CHANNELS = 8, WINDOW_SIDE = 6, FEWEST_WINDOWS = 8 };
static const double QUICK_MULTIPLIES = 6e8;

/* The reference's work for one output. */
static double multiplies(const trial *t) {
  return t->operation == CONVSTEP_CONV3D ? 27.0 * (double)t->args.conv3d.x.shape[1] + 20 : 40;
}

/* A conv1d row that goes through indices has no window of its own. */
static bool can_crop(const trial *t) {
  const convstep_conv1d_args *a = &t->args.conv1d;
  return t->operation == CONVSTEP_CONV3D ||
         (t->operation == CONVSTEP_CONV1D && !a->slots.rank && !a->token_offsets.rank &&
          !a->ring_positions.rank && !a->accepted_tokens.rank);
}

static void choose_windows(trial *t, sample *s) {
  const convstep_tensor *y = output_of(t->operation, &t->args);
  const int64_t conv3d[] = {1, WINDOW_CHANNELS, INT64_MAX, WINDOW_SIDE, WINDOW_SIDE},
                conv1d[] = {4, 1 << 16, INT64_MAX, 1, 1};
  const int64_t *most = t->operation == CONVSTEP_CONV3D ? conv3d : conv1d;
  window w = {0};
  double work = multiplies(t);
  s->whole = !can_crop(t) || work * (double)count_elements(y) <= QUICK_MULTIPLIES;
  for (int i = 0; i < y->rank; i++) {
    w.count[i] = s->whole ? y->shape[i] : cs_min(most[i], y->shape[i]);
    work *= (double)w.count[i];
  }
  s->window_count =
      s->whole ? 1 : (int)cs_clamp((int64_t)(QUICK_MULTIPLIES / 4 / work), FEWEST_WINDOWS, MAX_WINDOWS);
  uint64_t random = 0;
  for (int index = 0; index < s->window_count; index++) {
    for (int i = 0; i < y->rank; i++) {
      const int64_t room = y->shape[i] - w.count[i];
      w.first[i] = index < 4 ? room * (index >> (i == 3) & 1) : draw(&random, 0, room);
    }
    s->windows[index] = w;
  }
}

static convstep_tensor crop(convstep_tensor view, const window *w, unsigned dimensions) {
  for (int i = 0; i < view.rank; i++)
    if (dimensions >> i & 1)
      view = slice(view, i, w->first[i], w->count[i]);
  return view;
}

enum { ALL = 0x1f, ROWS_AND_CHANNELS = 0x03, BATCH_AND_PIXELS = 0x19 };

static convstep_tensor crop_carry(const trial *t, const sample *s, convstep_tensor carry, const window *w) {
  return s->whole ? carry
                  : crop(carry, w, t->operation == CONVSTEP_CONV3D ? BATCH_AND_PIXELS : ROWS_AND_CHANNELS);
}

static void append(sample *s, const convstep_tensor *y, const convstep_tensor *carry) {
  const int64_t values = count_elements(y), bits = carry ? count_elements(carry) : 0;
  if (!s->values) {
    s->values = allocate((size_t)(values * s->window_count), sizeof(float));
    s->carry = allocate((size_t)(bits * s->window_count), sizeof(uint32_t));
  }
  for (int64_t i = 0; i < values; i++)
    s->values[s->value_count++] = cs_load(element_at(y, i), y->dtype, 0);
  for (int64_t i = 0; i < bits; i++)
    memcpy(&s->carry[s->carry_count++], element_at(carry, i), (size_t)cs_element_bytes(carry->dtype));
}

/* Narrows the arguments to a window and, for conv3d, its halo. `w` becomes its place within that. */
static void crop_arguments(convstep_operation operation, step_args *args, window *w) {
  window outer = *w;
  if (operation == CONVSTEP_CONV3D) {
    convstep_conv3d_args *a = &args->conv3d;
    window inputs = *w;
    for (int i = 3; i < 5; i++) {
      inputs.first[i] = outer.first[i] = cs_max(w->first[i] - 1, 0);
      outer.count[i] = cs_min(w->first[i] + w->count[i] + 1, a->y.shape[i]) - outer.first[i];
      inputs.count[i] = outer.count[i] + a->x.shape[i] - a->y.shape[i];
    }
    a->x = crop(a->x, &inputs, BATCH_AND_PIXELS);
    a->cache = crop(a->cache, &inputs, BATCH_AND_PIXELS);
    a->cache_out = crop(a->cache_out, &inputs, BATCH_AND_PIXELS);
    a->residual = crop(a->residual, &outer, ALL);
    a->y = crop(a->y, &outer, ALL);
    a->weight = slice(a->weight, 0, w->first[1], w->count[1]);
    a->bias = slice(a->bias, 0, w->first[1], w->count[1]);
  } else {
    convstep_conv1d_args *a = &args->conv1d;
    convstep_tensor *const by_row[] = {&a->x, &a->y, &a->state, &a->state_out};
    for (int i = 0; i < CS_COUNT(by_row); i++)
      *by_row[i] = crop(*by_row[i], w, ROWS_AND_CHANNELS);
    a->weight = slice(a->weight, 0, w->first[1], w->count[1]);
    a->bias = slice(a->bias, 0, w->first[1], w->count[1]);
  }
  for (int i = 0; i < CONVSTEP_MAX_RANK; i++)
    w->first[i] -= outer.first[i];
}

/* Swaps an output for a dense one of its own, with the same contents: a step may leave some alone. */
static void redirect(convstep_tensor *view, convstep_dtype dtype) {
  const int64_t count = count_elements(view);
  void *copy = allocate((size_t)count, (size_t)cs_element_bytes(dtype));
  for (int64_t i = 0; i < count; i++)
    cs_move(copy, dtype, i, element_at(view, i), view->dtype, 0);
  *view = convstep_dense(copy, dtype, view->rank, view->shape);
}

sample expect(const trial *t) {
  trial copy = *t;
  sample s = {.dtype = output_of(t->operation, &copy.args)->dtype};
  convstep_context *reference = open_context(CONVSTEP_BACKEND_REFERENCE, NULL, 0);
  choose_windows(&copy, &s);
  for (int i = 0; i < s.window_count; i++) {
    step_args args = t->args;
    window w = s.windows[i];
    if (!s.whole)
      crop_arguments(t->operation, &args, &w);
    convstep_tensor *y = output_of(t->operation, &args), *carry = carry_of(t->operation, &args);
    redirect(y, CONVSTEP_F32);
    if (carry)
      redirect(carry, carry->dtype);
    must(run_step(reference, t->operation, &args));
    const convstep_tensor values = crop(*y, &w, ALL), bits = carry ? crop_carry(t, &s, *carry, &w) : values;
    append(&s, &values, carry ? &bits : NULL);
    free(y->data);
    free(carry ? carry->data : NULL);
  }
  convstep_context_destroy(reference);
  return s;
}

sample observe(const trial *t, const sample *expected) {
  step_args args = t->args;
  const convstep_tensor *y = output_of(t->operation, &args), *carry = carry_of(t->operation, &args);
  sample s = *expected;
  s.value_count = s.carry_count = 0;
  s.values = NULL;
  s.carry = NULL;
  for (const window *w = expected->windows; w < expected->windows + s.window_count; w++) {
    const convstep_tensor values = crop(*y, w, ALL), bits = carry ? crop_carry(t, &s, *carry, w) : values;
    append(&s, &values, carry ? &bits : NULL);
  }
  return s;
}

void sample_free(sample *s) {
  free(s->values);
  free(s->carry);
}

verdict compare(const sample *got, const sample *want) {
  const int fraction_bits = want->dtype == CONVSTEP_BF16 ? 7 : want->dtype == CONVSTEP_F16 ? 10 : 23;
  double difference = 0, size = 0, worst = 0;
  for (int64_t i = 0; i < want->value_count; i++) {
    const double a = got->values[i], b = want->values[i];
    if ((isnan(a) && isnan(b)) || (isinf(a) && a == b))
      continue;
    difference += (a - b) * (a - b);
    size += b * b;
    worst = fmax(worst, fabs(a - b) / (ldexp(cs_float_from_bits(cs_float_bits(want->values[i]) & 0x7f800000),
                                             -fraction_bits) +
                                       1e-3));
  }
  return (verdict){difference == 0 ? 0 : sqrt(difference / size), worst,
                   memcmp(got->carry, want->carry, (size_t)want->carry_count * sizeof(uint32_t)) == 0};
}

bool is_acceptable(verdict v, const trial *t, const sample *want) {
  enum { ENOUGH_VALUES = 4096 };
  const bool fast = t->operation == CONVSTEP_CONV3D && t->args.conv3d.math == CONVSTEP_MATH_FAST;
  const double limit = (fast ? 5e-3 : 2e-3) * (want->value_count < ENOUGH_VALUES ? 2 : 1);
  /* Fast math spreads an error of about 4e-3 over all outputs, small ones too: this is ten times that. */
  return v.carry_exact && v.error <= limit && v.worst <= (fast ? 40 : 1);
}
