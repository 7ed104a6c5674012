/* The conv1d steps of convstep._native. */
#include "eager.h"

#include <inttypes.h>

#include "check.h"

/* How a function of the package differs from the others. _native.pyi says what each means. */
enum { HISTORY_FIRST = 1, ZERO_PADDING = 2, NEW_Y = 4, ONE_SLOT = 8, ENGINE_BATCH = 16 };

bool add_conv1d_flags(PyObject *module) {
  return !PyModule_AddIntMacro(module, HISTORY_FIRST) && !PyModule_AddIntMacro(module, ZERO_PADDING) &&
         !PyModule_AddIntMacro(module, NEW_Y) && !PyModule_AddIntMacro(module, ONE_SLOT) &&
         !PyModule_AddIntMacro(module, ENGINE_BATCH);
}

static convstep_status expect_rank(const char *name, const convstep_tensor *view, int rank,
                                   const char *shape) {
  return cs_expect(name, view, ~0U, shape, rank, (int64_t[]){CS_ANY, CS_ANY, CS_ANY});
}

static const convstep_context *take_inputs(reader *r, convstep_conv1d_args *a) {
  const convstep_context *context = take_context(r);
  a->stream = take_stream(r);
  a->x = take_operand(r, "x");
  a->state = take_operand(r, "state");
  a->weight = take_operand(r, "weight");
  a->bias = take_operand(r, "bias");
  return context;
}

static convstep_status run(const reader *r, const convstep_context *context, const convstep_conv1d_args *a) {
  if (r->rehearses)
    return convstep_conv1d_plan(context, a, UNUSED_PLAN);
  PyThreadState *state = leave_python(r);
  const convstep_status status = convstep_conv1d_step(context, a);
  return_to_python(state);
  return status;
}

static convstep_status decode(const reader *r, const convstep_context *context,
                              const convstep_conv1d_args *a) {
  CS_TRY(expect_rank("x", &a->x, 2, "(B, D)"));
  CS_TRY(expect_rank("state", &a->state, 3, "(B, D, W - 1)"));
  if (a->state.shape[0] != a->x.shape[0])
    return cs_fail(CONVSTEP_ERROR_SHAPE, "state has %" PRId64 " rows, expected the %" PRId64 " of x",
                   a->state.shape[0], a->x.shape[0]);
  return run(r, context, a);
}

static PyObject *read_and_decode(reader r) {
  convstep_conv1d_args a = {.struct_size = sizeof a};
  const convstep_context *context = take_inputs(&r, &a);
  a.y = take_new_output(&r, "y");
  a.state_out = take_new_output(&r, "state_out");
  return r.failed ? NULL : finish(decode(&r, context, &a));
}

PyObject *conv1d_decode_step(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  return read_and_decode((reader){arguments, arguments + count});
}

/* Engines keep indices in buffers for the largest batch. The library refuses what else is amiss. */
static void trim_indices(convstep_conv1d_args *a) {
  const convstep_tensor *batch = cs_is_given(&a->token_offsets) ? &a->slots : &a->x;
  convstep_tensor *const indices[] = {&a->slots, &a->accepted_tokens, &a->read_choice, &a->write_choice,
                                      &a->token_offsets};
  for (int i = 0; cs_is_given(batch) && i < CS_COUNT(indices); i++)
    indices[i]->shape[0] = cs_min(indices[i]->shape[0], batch->shape[0] + (indices[i] == &a->token_offsets));
}

/* To the library, a row that does not fit its slot is padding. Here every row would be. */
static convstep_status expect_room_for_drafts(const convstep_conv1d_args *a) {
  const int64_t needed = a->weight.shape[1] - 2 + a->x.shape[2];
  if (!cs_is_given(&a->accepted_tokens) || cs_is_given(&a->token_offsets) || a->x.rank != 3 ||
      a->weight.rank != 2 || a->state.rank != 3 || a->state.shape[2] >= needed)
    return CONVSTEP_OK;
  return cs_fail(CONVSTEP_ERROR_SHAPE,
                 "state has %" PRId64 " columns, expected at least W - 2 + T = %" PRId64
                 " for speculative decoding",
                 a->state.shape[2], needed);
}

static convstep_status run_as(int64_t flags, const reader *r, const convstep_context *context,
                              convstep_conv1d_args *a) {
  a->window = flags & HISTORY_FIRST ? CONVSTEP_WINDOW_FIRST : CONVSTEP_WINDOW_LAST;
  a->padding_output = flags & ZERO_PADDING ? CONVSTEP_PADDING_OUTPUT_ZERO : CONVSTEP_PADDING_OUTPUT_KEEP;
  if (flags & ONE_SLOT)
    CS_TRY(expect_rank("slots", &a->slots, 1, "(B)"));
  if (flags & ENGINE_BATCH)
    trim_indices(a);
  CS_TRY(expect_room_for_drafts(a));
  return run(r, context, a);
}

/* Takes the next argument if it is the one at `place`, which need not be read twice. */
static bool take_again(reader *r, PyObject *const *place) {
  return !r->failed && r->next < r->end && *r->next == *place && take(r);
}

static PyObject *read_and_step(reader r) {
  enum { X = 2, STATE };
  PyObject *const *arguments = r.next;
  convstep_conv1d_args a = {.struct_size = sizeof a, .has_null_slot = true};
  const convstep_context *context = take_inputs(&r, &a);
  const int64_t flags = take_integer(&r);
  a.y = take_again(&r, arguments + X) ? a.x : (flags & NEW_Y ? take_new_output : take_operand)(&r, "y");
  a.state_out = take_again(&r, arguments + STATE) ? a.state : take_operand(&r, "state_out");
  a.activation = take_activation(&r);
  a.null_slot = take_integer(&r);
  const struct {
    const char *name;
    convstep_tensor *view;
  } indices[] = {{"slots", &a.slots},
                 {"ring_positions", &a.ring_positions},
                 {"accepted_tokens", &a.accepted_tokens},
                 {"token_offsets", &a.token_offsets},
                 {"read_choice", &a.read_choice},
                 {"write_choice", &a.write_choice},
                 {"has_history", &a.has_history},
                 {"sequence_ids", &a.sequence_ids}};
  for (int i = 0; i < CS_COUNT(indices) && r.next < r.end; i++)
    *indices[i].view = take_operand(&r, indices[i].name);
  return r.failed ? NULL : finish(run_as(flags, &r, context, &a));
}

PyObject *conv1d(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  return read_and_step((reader){arguments, arguments + count});
}

/* ---- Shortcuts, for the calls that decoding makes for each layer and token ---- */

static bool succeeds(PyObject *result) {
  Py_XDECREF(result);
  return result;
}

PyObject *try_decode_step(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  enum { X, STATE, WEIGHT, BIAS, COUNT };
  shortcut s;
  if (!open_shortcut(&s, arguments, count) || count != COUNT)
    return close_shortcut(&s, NULL);
  PyObject *allocator = allocator_for(s.seen[X].view.device); /* a state on another device is refused */
  PyObject *y = empty_like(&s.seen[X], allocator),
           *state_out = y ? empty_like(&s.seen[STATE], allocator) : NULL;
  PyObject *const step[] = {s.context,       s.stream, arguments[X], arguments[STATE], arguments[WEIGHT],
                            arguments[BIAS], y,        state_out};
  const bool ran =
      state_out && succeeds(read_and_decode((reader){step, step + CS_COUNT(step), .seen = s.seen}));
  PyObject *result = ran ? PyTuple_Pack(2, y, state_out) : NULL;
  Py_XDECREF(y);
  Py_XDECREF(state_out);
  return close_shortcut(&s, result);
}

/* Null for an `x` of another type than the pool, whose copy is left to the long way. */
static PyObject *output_of_update(const seen_tensor *x, const seen_tensor *pool, bool is_new, PyObject *out) {
  if (is_new || out != Py_None)
    return is_new ? empty_like(x, allocator_for(x->view.device)) : Py_NewRef(out);
  const DLDataType given = x->view.dtype, stored = pool->view.dtype;
  return stored.code == given.code && stored.bits == given.bits ? Py_NewRef(x->object) : NULL;
}

PyObject *try_update(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  enum { X, POOL, WEIGHT, BIAS, OUT, FLAGS, OPTIONS };
  enum { STEP_OPTIONS = 9, MOST_OPTIONS = 8 }; /* where conv1d() has them, and their number */
  shortcut s;
  if (!open_shortcut(&s, arguments, count) || count < OPTIONS || count > OPTIONS + MOST_OPTIONS)
    return close_shortcut(&s, NULL);
  const bool is_new = PyLong_AsLong(arguments[FLAGS]) & NEW_Y;
  PyObject *pool = arguments[POOL], *y = output_of_update(&s.seen[X], &s.seen[POOL], is_new, arguments[OUT]);
  PyObject *step[STEP_OPTIONS + MOST_OPTIONS] = {
      s.context, s.stream, arguments[X], pool, arguments[WEIGHT], arguments[BIAS], arguments[FLAGS], y, pool};
  for (int i = OPTIONS; i < count; i++)
    step[STEP_OPTIONS + i - OPTIONS] = arguments[i];
  const bool ran =
      y && succeeds(read_and_step((reader){step, step + STEP_OPTIONS + count - OPTIONS, .seen = s.seen}));
  if (!ran || !note_writes(pool, is_new ? NULL : y))
    Py_CLEAR(y);
  return close_shortcut(&s, y);
}
