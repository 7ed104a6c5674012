/* The norm_silu entry points: from the caller's arguments to a problem. */
#include "check.h"
#include "dispatch.h"

enum { OPERANDS = 3 };

typedef struct {
  convstep_norm_silu_args args;
  cs_operand operands[OPERANDS];
  cs_problem problem;
  cs_choice choice;
} call;

static convstep_status prepare(const convstep_context *context, const convstep_norm_silu_args *args,
                               call *c) {
  const convstep_norm_silu_args *a = &c->args;
  const int64_t *x = a->x.shape;
  CS_TRY(cs_check_pointer("context", context));
  CS_TRY(cs_read_struct("args", args, CS_SIZE_THROUGH(convstep_norm_silu_args, stream), &c->args,
                        sizeof c->args));
  CS_TRY(cs_check_option("activation", (int)a->activation, 2, "convstep_activation"));
  c->operands[0] = (cs_operand){"x", &a->x, CS_INPUT};
  c->operands[1] = (cs_operand){"gamma", &a->gamma, CS_INPUT};
  c->operands[2] = (cs_operand){"y", &a->y, CS_OUTPUT, &a->x};
  CS_TRY(cs_check_views(c->operands, OPERANDS));
  CS_TRY(cs_expect("x", &a->x, CS_HALF_TYPES, "(B, C, T, H, W)", 5,
                   (int64_t[]){CS_ANY, CS_ANY, CS_ANY, CS_ANY, CS_ANY}));
  CS_TRY(cs_check_channels("x", x[1]));
  CS_TRY(cs_expect("gamma", &a->gamma, CS_DTYPE(a->x.dtype) | CS_DTYPE(CONVSTEP_F32), "(C)", 1, &x[1]));
  CS_TRY(cs_expect("y", &a->y, cs_output_types(context, a->x.dtype), "that of x", 5, x));

  const cs_norm norm = {.size = {x[0], x[2], x[3], x[4]},
                        .channels = x[1],
                        .dtype = a->x.dtype,
                        .y_dtype = a->y.dtype,
                        .gamma_dtype = a->gamma.dtype,
                        .x = cs_volume_of(&a->x),
                        .y = cs_volume_of(&a->y),
                        .gamma = a->gamma.data,
                        .gamma_stride = cs_stride(&a->gamma, 0),
                        .silu = a->activation == CONVSTEP_ACTIVATION_SILU};
  c->problem = (cs_problem){.operation = CONVSTEP_NORM_SILU, .stream = a->stream, .norm = norm};
  return cs_count_pixels(norm.size) ? cs_choose(context, &c->problem, &c->choice)
                                    : cs_choose_nothing(&c->choice);
}

convstep_status convstep_norm_silu_plan(const convstep_context *context, const convstep_norm_silu_args *args,
                                        convstep_plan *plan) {
  call c;
  CS_TRY(prepare(context, args, &c));
  return cs_report(&c.choice, plan);
}

convstep_status convstep_norm_silu(const convstep_context *context, const convstep_norm_silu_args *args) {
  call c;
  CS_TRY(prepare(context, args, &c));
  CS_TRY(cs_check_memory(context, c.operands, OPERANDS));
  return cs_run(context, &c.problem, &c.choice);
}
