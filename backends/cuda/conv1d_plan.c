/* The row of the CUDA conv1d kernel for decoding: how wide its accesses can be, and its grid. */
#include <limits.h>

#include "conv1d.h"

enum { WIDEST = 8, WIDE = 4, LAG = CS_DECODE_TAPS - 1 };

static bool is_interleaved(const cs_channels *t, int width, int columns) {
  return t->channel == columns && t->inner == 1 && cs_is_run_aligned(t, width * columns, false);
}

/* 0 if the state lies as (slots, L, D), L if as (slots, D, L), and -1 if `width` channels make no aligned
 * run. */
static int interleave_for(const cs_conv1d *p, int width) {
  if (p->channels % width)
    return -1;
  if (cs_runs_along_channels(&p->state, width) && cs_runs_along_channels(&p->state_out, width))
    return 0;
  /* The run is written back whole, which must not touch a column that the step leaves alone. */
  const bool rewrites_all =
      !p->ring_positions.data && !p->accepted_tokens.data && (!p->history_first || p->columns == p->taps - 1);
  const bool in_place = p->state.data == p->state_out.data && !p->read_choice.data && !p->write_choice.data;
  return (rewrites_all || in_place) && p->columns <= CS_MAX_INTERLEAVED_COLUMNS &&
                 is_interleaved(&p->state, width, p->columns) &&
                 is_interleaved(&p->state_out, width, p->columns)
             ? p->columns
             : -1;
}

static bool is_usual(const cs_conv1d *p, int width) {
  const convstep_dtype dtype = p->x.dtype;
  const bool int32 = p->slots.dtype != CONVSTEP_I64 && p->token_offsets.dtype != CONVSTEP_I64 &&
                     p->accepted_tokens.dtype != CONVSTEP_I64;
  return p->taps == CS_DECODE_TAPS && dtype != CONVSTEP_F32 && p->state.dtype == dtype && int32 &&
         !p->ring_positions.data && !p->read_choice.data && !p->write_choice.data &&
         interleave_for(p, width) >= 0 && cs_runs_along_channels(&p->x, width) &&
         cs_runs_along_channels(&p->y, width) && p->weight.dtype == dtype &&
         is_interleaved(&p->weight, width, CS_DECODE_TAPS) &&
         (!p->bias.data || (p->bias.dtype == dtype && cs_runs_along_channels(&p->bias, width)));
}

static bool is_common(const cs_conv1d *p, int width) {
  return cs_is_common_decode(p) && is_usual(p, width) && interleave_for(p, width) <= LAG;
}

/* A small step is all latency, and is quickest on many threads with few channels each. A large one is all
 * bandwidth, and wants the widest accesses. */
static cs_conv1d_params choose(const cs_device *device, const cs_conv1d *p) {
  const int64_t per_processor = p->rows * p->channels / device->processors;
  const bool large = per_processor > 65536;
  cs_conv1d_params k = {.conv = *p,
                        .threads = per_processor <= 256 ? CS_CONV1D_THREADS / 2 : CS_CONV1D_THREADS,
                        .prefetches = device->overlaps_launches && per_processor <= 8192};
  for (k.width = per_processor <= 512      ? 2
                 : !large || p->slots.data ? WIDE
                                           : WIDEST;
       k.width > 1; k.width /= 2)
    if (is_common(p, k.width))
      break;
  k.form = k.width > 1 ? CS_COMMON_STEP : is_usual(p, WIDE) ? CS_USUAL_STEP : CS_ANY_STEP;
  if (k.form != CS_COMMON_STEP)
    k.width = !cs_rounds_tokens(p) && p->x.channel == 1 && p->y.channel == 1 && interleave_for(p, WIDE) >= 0
                  ? WIDE
                  : 1;
  /* Three interleaved 16-bit columns of four channels would move in 8-byte pieces. */
  if (k.form == CS_ANY_STEP && k.width == WIDE && large && p->state.dtype != CONVSTEP_F32 &&
      interleave_for(p, WIDEST) == LAG)
    k.width = WIDEST;
  k.interleave = k.width == 1 ? 0 : interleave_for(p, k.width);
  return k;
}

static cs_conv1d_params with_row_shift(cs_conv1d_params k) {
  while (1 << k.row_shift < k.threads && (int64_t)k.width << k.row_shift < k.conv.channels)
    k.row_shift++;
  return k;
}

/* Dense rows of an odd length are unaligned, but every eighth starts on a multiple of 16 bytes again. So
 * eight rows are folded into one aligned row, which the common kernel can take. */
static bool fold_rows(const cs_conv1d *p, cs_conv1d_params *folded) {
  const int64_t channels = p->channels;
  if (p->slots.data || channels % WIDEST == 0 || channels < WIDEST || channels > CONVSTEP_MAX_SIZE / WIDEST ||
      p->rows < WIDEST || p->x.outer != channels || p->y.outer != channels ||
      p->state.outer != LAG * channels || p->state_out.outer != LAG * channels)
    return false;
  *folded = (cs_conv1d_params){
      WIDEST, LAG, CS_COMMON_STEP, .period = (int)channels, .threads = CS_CONV1D_THREADS, .conv = *p};
  cs_conv1d *f = &folded->conv;
  f->rows /= WIDEST;
  f->channels *= WIDEST;
  f->x.outer = f->y.outer = f->channels;
  f->state.outer = f->state_out.outer = LAG * f->channels;
  return is_common(f, WIDEST) && interleave_for(f, WIDEST) == LAG;
}

static void skip_rows(cs_conv1d *p, int64_t rows) {
  cs_channels *const tensors[] = {&p->x, &p->y, &p->state, &p->state_out};
  for (int i = 0; i < CS_COUNT(tensors); i++)
    tensors[i]->data = cs_skip(tensors[i]->data, tensors[i]->dtype, rows * tensors[i]->outer);
  p->rows -= rows;
}

/* Folded rows, and then those that are left. */
typedef struct {
  int count;
  cs_conv1d_params launches[2];
} conv1d_plan;

static const char *plan(const convstep_context *context, const cs_kernel *kernel, const cs_problem *problem,
                        cs_plan *plan) {
  cs_conv1d rest = problem->conv1d;
  if (!cs_can_stream(&rest))
    return "it takes at most 4 taps, a state in and out for every row, and no int64 ring positions";
  if (rest.rows * cs_ceil_div(rest.channels, CS_CONV1D_THREADS) > INT_MAX)
    return "the step needs more than 2^31 blocks";
  conv1d_plan own = {0};
  cs_conv1d_params folded;
  if (fold_rows(&rest, &folded)) {
    own.launches[own.count++] = with_row_shift(folded);
    skip_rows(&rest, folded.conv.rows * WIDEST);
  }
  if (rest.rows > 0)
    own.launches[own.count++] = with_row_shift(choose(context->state, &rest));
  CS_SAVE_PLAN(plan, own);
  return NULL;
}

static void print(const cs_plan *plan, FILE *to) {
  static const char *const forms[] = {"general", "usual", "common"};
  conv1d_plan own;
  CS_LOAD_PLAN(plan, own);
  for (const cs_conv1d_params *k = own.launches; k < own.launches + own.count; k++)
    (void)fprintf(to, "%s%s step%s, %d channels a thread, state %s", k > own.launches ? "; then " : "",
                  forms[k->form], k->period ? " on folded rows" : "", k->width,
                  k->interleave ? "in one run" : "column by column");
}

static convstep_status run(const convstep_context *context, const cs_kernel *kernel,
                           const cs_problem *problem, const cs_plan *plan) {
  conv1d_plan own;
  CS_LOAD_PLAN(plan, own);
  cs_visit visit;
  CS_TRY(cs_cuda_enter(context, problem->stream, &visit));
  cudaError_t error = cudaSuccess;
  for (int i = 0; i < own.count && error == cudaSuccess; i++)
    error = cs_launch_conv1d(&own.launches[i], visit.queue);
  return cs_cuda_leave(&visit, "conv1d", error);
}

const cs_kernel cs_cuda_conv1d = {
    .name = "stream", .operation = CONVSTEP_CONV1D, .plan = plan, .print = print, .run = run};
