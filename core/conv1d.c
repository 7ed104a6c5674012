/* The conv1d entry points: from the caller's arguments to a problem. */
#include <inttypes.h>
#include <string.h>

#include "check.h"
#include "dispatch.h"

enum { OPERANDS = 14 };

typedef struct {
  convstep_conv1d_args args;
  cs_operand operands[OPERANDS];
  cs_problem problem;
  cs_choice choice;
} call;

/* The state that gives the pool its shape and type. It is left out only if both are. */
static const convstep_tensor *pool_of(const convstep_conv1d_args *a) {
  return cs_is_given(&a->state) ? &a->state : &a->state_out;
}

static const char *pool_name(const convstep_conv1d_args *a) {
  return cs_is_given(&a->state) ? "state" : "state_out";
}

static convstep_status check_states(const convstep_conv1d_args *a) {
  const char *resumes = cs_is_given(&a->ring_positions)    ? "ring_positions"
                        : cs_is_given(&a->accepted_tokens) ? "accepted_tokens"
                                                           : NULL;
  if (resumes && cs_is_given(&a->has_history))
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "has_history cannot go with %s", resumes);
  if (!cs_is_given(&a->state) && (resumes || cs_is_given(&a->has_history)))
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "state is missing, and %s needs it",
                   resumes ? resumes : "has_history");
  if (!cs_is_given(pool_of(a)) && cs_is_given(&a->slots))
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "slots needs state or state_out");
  if (cs_is_given(pool_of(a)) && cs_is_given(&a->sequence_ids))
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "sequence_ids cannot go with a state, neither initial nor final");
  return CONVSTEP_OK;
}

static convstep_status check_options(const convstep_conv1d_args *a) {
  CS_TRY(cs_check_option("activation", (int)a->activation, 2, "convstep_activation"));
  CS_TRY(cs_check_option("window", (int)a->window, 2, "convstep_window"));
  CS_TRY(cs_check_option("padding_output", (int)a->padding_output, 2, "convstep_padding_output"));
  if (cs_is_given(&a->ring_positions) && a->window != CONVSTEP_WINDOW_LAST)
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "ring_positions needs window = CONVSTEP_WINDOW_LAST");
  if (cs_is_given(&a->accepted_tokens) && a->window != CONVSTEP_WINDOW_FIRST)
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "accepted_tokens needs window = CONVSTEP_WINDOW_FIRST");
  if ((cs_is_given(&a->read_choice) || cs_is_given(&a->write_choice)) && a->slots.rank != 2)
    return cs_fail(CONVSTEP_ERROR_SHAPE, "slots %s, expected (B, n) to choose a row's slots from",
                   cs_is_given(&a->slots) ? "is no table" : "is missing");
  return check_states(a);
}

static convstep_status check_data(const convstep_context *context, const convstep_conv1d_args *a) {
  const bool ragged = cs_is_given(&a->token_offsets);
  CS_TRY(cs_expect("x", &a->x, CS_FLOAT_TYPES, ragged ? "(tokens, D)" : "(B, D) or (B, D, T)",
                   a->x.rank == 3 && !ragged ? 3 : 2, (int64_t[]){CS_ANY, CS_ANY, CS_ANY}));
  const int64_t channels = a->x.shape[1];
  CS_TRY(cs_expect("weight", &a->weight, CS_FLOAT_TYPES, "(D, W)", 2, (int64_t[]){channels, CS_ANY}));
  const int64_t taps = a->weight.shape[1];
  if (taps < 2 || taps > CS_MAX_TAPS)
    return cs_fail(CONVSTEP_ERROR_SHAPE, "weight has W = %" PRId64 ", expected 2 to %d", taps, CS_MAX_TAPS);
  CS_TRY(cs_expect("bias", &a->bias, CS_FLOAT_TYPES, "(D)", 1, &channels));
  const convstep_tensor *pool = pool_of(a);
  CS_TRY(cs_expect(pool_name(a), pool, CS_FLOAT_TYPES, "(slots, D, L)", 3,
                   (int64_t[]){CS_ANY, channels, CS_ANY}));
  if (cs_is_given(pool) && pool->shape[2] < taps - 1)
    return cs_fail(CONVSTEP_ERROR_SHAPE, "%s has %" PRId64 " columns, expected at least W - 1 = %" PRId64,
                   pool_name(a), pool->shape[2], taps - 1);
  CS_TRY(cs_expect("y", &a->y, cs_output_types(context, a->x.dtype), "that of x", a->x.rank, a->x.shape));
  return cs_expect("state_out", &a->state_out, CS_DTYPE(pool->dtype), "that of state", 3, pool->shape);
}

static convstep_status check_indices(const convstep_conv1d_args *a, int64_t *rows) {
  const unsigned integers = CS_DTYPE(CONVSTEP_I32) | CS_DTYPE(CONVSTEP_I64);
  CS_TRY(cs_expect("token_offsets", &a->token_offsets, integers, "(B + 1)", 1, (int64_t[]){CS_ANY}));
  *rows = cs_is_given(&a->token_offsets) ? a->token_offsets.shape[0] - 1 : a->x.shape[0];
  if (*rows < 0)
    return cs_fail(CONVSTEP_ERROR_SHAPE, "token_offsets is empty, expected B + 1 values");
  const bool table = a->slots.rank == 2;
  CS_TRY(cs_expect("slots", &a->slots, integers, table ? "(B, n)" : "(B)", 1 + table,
                   (int64_t[]){*rows, CS_ANY}));
  const convstep_tensor *pool = pool_of(a);
  if (!cs_is_given(&a->slots) && cs_is_given(pool) && pool->shape[0] < *rows)
    return cs_fail(CONVSTEP_ERROR_SHAPE,
                   "%s has %" PRId64 " slots, expected one for each of the %" PRId64 " rows", pool_name(a),
                   pool->shape[0], *rows);
  if (table && a->slots.shape[1] == 0)
    return cs_fail(CONVSTEP_ERROR_SHAPE, "slots has no columns, expected at least one");
  CS_TRY(cs_expect("read_choice", &a->read_choice, integers, "(B)", 1, rows));
  CS_TRY(cs_expect("write_choice", &a->write_choice, integers, "(B)", 1, rows));
  CS_TRY(cs_expect("ring_positions", &a->ring_positions, integers, "(B)", 1, rows));
  CS_TRY(cs_expect("accepted_tokens", &a->accepted_tokens, integers, "(B)", 1, rows));
  CS_TRY(cs_expect("has_history", &a->has_history, integers | CS_DTYPE(CONVSTEP_BOOL), "(B)", 1, rows));
  if (cs_is_given(&a->sequence_ids) && a->x.rank != 3)
    return cs_fail(CONVSTEP_ERROR_SHAPE, "sequence_ids needs an x of (B, D, T)");
  return cs_expect("sequence_ids", &a->sequence_ids, integers, "(B, T)", 2,
                   (int64_t[]){*rows, a->x.shape[2]});
}

static cs_channels rows_of(const convstep_tensor *view) {
  return (cs_channels){view->data, view->dtype, cs_stride(view, 0), cs_stride(view, 1), cs_stride(view, 2)};
}

/* With token offsets all rows start at x[0], and the first dimension steps over tokens. */
static cs_channels tokens_of(const convstep_tensor *view, bool ragged) {
  return ragged ? (cs_channels){view->data, view->dtype, 0, cs_stride(view, 1), cs_stride(view, 0)}
                : rows_of(view);
}

static cs_channels parameters_of(const convstep_tensor *view) {
  return (cs_channels){view->data, view->dtype, 0, cs_stride(view, 0), cs_stride(view, 1)};
}

static cs_indices indices_of(const convstep_tensor *view) {
  /* Kernels take null for absent, but a plan may be asked for before a tensor is allocated. */
  static const int64_t stand_in;
  const void *data = !cs_is_given(view) ? NULL : view->data ? view->data : &stand_in;
  return (cs_indices){data, cs_stride(view, 0), view->dtype};
}

static cs_channels states_of(const convstep_tensor *view, convstep_dtype stored) {
  return cs_is_given(view) ? rows_of(view) : (cs_channels){.dtype = stored};
}

static cs_conv1d describe(const convstep_conv1d_args *a, int64_t rows) {
  const bool ragged = cs_is_given(&a->token_offsets);
  const convstep_tensor *pool = pool_of(a);
  const bool pooled = cs_is_given(pool);
  const convstep_dtype stored = pooled ? pool->dtype : a->x.dtype;
  return (cs_conv1d){.rows = rows,
                     .channels = a->x.shape[1],
                     .slot_count = pooled ? pool->shape[0] : rows,
                     .tokens = (int)(ragged           ? a->x.shape[0]
                                     : a->x.rank == 3 ? a->x.shape[2]
                                                      : 1),
                     .taps = (int)a->weight.shape[1],
                     .columns = (int)(pooled ? pool->shape[2] : a->weight.shape[1] - 1),
                     .x = tokens_of(&a->x, ragged),
                     .y = tokens_of(&a->y, ragged),
                     .state = states_of(&a->state, stored),
                     .state_out = states_of(&a->state_out, stored),
                     .weight = parameters_of(&a->weight),
                     .bias = parameters_of(&a->bias),
                     .slots = indices_of(&a->slots),
                     .read_choice = indices_of(&a->read_choice),
                     .write_choice = indices_of(&a->write_choice),
                     .token_offsets = indices_of(&a->token_offsets),
                     .ring_positions = indices_of(&a->ring_positions),
                     .accepted_tokens = indices_of(&a->accepted_tokens),
                     .choice_count = a->slots.rank == 2 ? a->slots.shape[1] : 1,
                     .choice_stride = cs_stride(&a->slots, 1),
                     .null_slot = a->has_null_slot ? a->null_slot : -1,
                     .history_first = a->window == CONVSTEP_WINDOW_FIRST,
                     .silu = a->activation == CONVSTEP_ACTIVATION_SILU,
                     .zero_padding = a->padding_output == CONVSTEP_PADDING_OUTPUT_ZERO,
                     .reads_state = cs_is_given(&a->state),
                     .writes_state = cs_is_given(&a->state_out),
                     .has_history = indices_of(&a->has_history),
                     .sequence_ids = indices_of(&a->sequence_ids),
                     .id_stride = cs_stride(&a->sequence_ids, 1)};
}

static convstep_status prepare(const convstep_context *context, const convstep_conv1d_args *args, call *c) {
  const convstep_conv1d_args *a = &c->args;
  CS_TRY(cs_check_pointer("context", context));
  CS_TRY(
      cs_read_struct("args", args, CS_SIZE_THROUGH(convstep_conv1d_args, stream), &c->args, sizeof c->args));
  const cs_operand operands[OPERANDS] = {{"x", &a->x, CS_INPUT},
                                         {"state", &a->state, CS_OPTIONAL},
                                         {"weight", &a->weight, CS_INPUT},
                                         {"bias", &a->bias, CS_OPTIONAL},
                                         {"y", &a->y, CS_OUTPUT, &a->x},
                                         {"state_out", &a->state_out, CS_OUTPUT | CS_OPTIONAL, &a->state},
                                         {"slots", &a->slots, CS_OPTIONAL},
                                         {"read_choice", &a->read_choice, CS_OPTIONAL},
                                         {"write_choice", &a->write_choice, CS_OPTIONAL},
                                         {"token_offsets", &a->token_offsets, CS_OPTIONAL},
                                         {"ring_positions", &a->ring_positions, CS_OPTIONAL},
                                         {"accepted_tokens", &a->accepted_tokens, CS_OPTIONAL},
                                         {"has_history", &a->has_history, CS_OPTIONAL},
                                         {"sequence_ids", &a->sequence_ids, CS_OPTIONAL}};
  memcpy(c->operands, operands, sizeof operands);
  int64_t rows = 0;
  CS_TRY(cs_check_views(c->operands, OPERANDS));
  CS_TRY(check_options(a));
  CS_TRY(check_data(context, a));
  CS_TRY(check_indices(a, &rows));

  c->problem = (cs_problem){.operation = CONVSTEP_CONV1D, .stream = a->stream, .conv1d = describe(a, rows)};
  const cs_conv1d *p = &c->problem.conv1d;
  return p->rows && p->channels && p->tokens ? cs_choose(context, &c->problem, &c->choice)
                                             : cs_choose_nothing(&c->choice);
}

convstep_status convstep_conv1d_plan(const convstep_context *context, const convstep_conv1d_args *args,
                                     convstep_plan *plan) {
  call c;
  CS_TRY(prepare(context, args, &c));
  return cs_report(&c.choice, plan);
}

convstep_status convstep_conv1d_step(const convstep_context *context, const convstep_conv1d_args *args) {
  call c;
  CS_TRY(prepare(context, args, &c));
  CS_TRY(cs_check_memory(context, c.operands, OPERANDS));
  return cs_run(context, &c.problem, &c.choice);
}
