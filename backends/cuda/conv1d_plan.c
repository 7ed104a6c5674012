/* The CUDA conv1d kernel's row: how wide its accesses can be, and its grid. */
#include <limits.h>

#include "conv1d.h"

enum { WIDEST = 8, WIDE = 4, LAG = CS_MAX_TAPS - 1 };

/* Whether runs of `count` elements can start at each outer index, and at each inner one if that counts. */
static bool is_aligned(const cs_channels *t, int count, bool inner_counts) {
  const int64_t bytes = cs_element_bytes(t->dtype), run = count * bytes, alignment = cs_min(run & -run, 16);
  return cs_is_aligned(t->data, (size_t)alignment) && t->outer * bytes % alignment == 0 &&
         (!inner_counts || t->inner * bytes % alignment == 0);
}

static bool is_planar(const cs_channels *t, int lanes) {
  return t->channel == 1 && is_aligned(t, lanes, true);
}

static bool is_interleaved(const cs_channels *t, int lanes, int columns) {
  return t->channel == columns && t->inner == 1 && is_aligned(t, lanes * columns, false);
}

/* 0 for a planar state, L for an interleaved one, and -1 if `lanes` channels make no aligned run. */
static int interleave_for(const cs_conv1d *p, int lanes) {
  if (p->channels % lanes)
    return -1;
  if (is_planar(&p->state, lanes) && is_planar(&p->state_out, lanes))
    return 0;
  /* The run is written back whole, which must not touch a column that the step leaves alone. */
  const bool rewrites_all =
      !p->ring_positions.data && !p->accepted_tokens.data && (!p->history_first || p->columns == p->taps - 1);
  const bool in_place = p->state.data == p->state_out.data && !p->read_choice.data && !p->write_choice.data;
  return (rewrites_all || in_place) && p->columns <= CS_MAX_INTERLEAVED_COLUMNS &&
                 is_interleaved(&p->state, lanes, p->columns) &&
                 is_interleaved(&p->state_out, lanes, p->columns)
             ? p->columns
             : -1;
}

static bool is_plain(const cs_conv1d *p, int lanes) {
  const int interleave = interleave_for(p, lanes);
  return cs_is_common_decode(p) && (interleave == 0 || interleave == LAG) && is_planar(&p->x, lanes) &&
         is_planar(&p->y, lanes) && p->weight.dtype == p->x.dtype &&
         is_interleaved(&p->weight, lanes, CS_MAX_TAPS) &&
         (!p->bias.data || (p->bias.dtype == p->x.dtype && is_planar(&p->bias, lanes)));
}

/* A small step is all latency, and is quickest spread thin. A large one wants the widest accesses. */
static cs_conv1d_params choose(const cs_device *device, const cs_conv1d *p) {
  const int64_t per_processor = p->rows * p->channels / device->processors;
  const bool large = per_processor > 65536;
  cs_conv1d_params k = {.conv = *p,
                        .threads = per_processor <= 256 ? CS_CONV1D_THREADS / 2 : CS_CONV1D_THREADS,
                        .prefetches = device->overlaps_launches && per_processor <= 8192};
  for (k.lanes = per_processor <= 512      ? 2
                 : !large || p->slots.data ? WIDE
                                           : WIDEST;
       k.lanes > 1; k.lanes /= 2)
    if ((k.plain = is_plain(p, k.lanes)))
      break;
  const bool keeps_tokens = p->state.dtype == p->x.dtype || p->state.dtype == CONVSTEP_F32;
  if (!k.plain)
    k.lanes =
        keeps_tokens && p->x.channel == 1 && p->y.channel == 1 && interleave_for(p, WIDE) >= 0 ? WIDE : 1;
  /* Three interleaved 16-bit columns of four channels would move in 8-byte pieces. */
  if (!k.plain && k.lanes == WIDE && large && p->state.dtype != CONVSTEP_F32 &&
      interleave_for(p, WIDEST) == LAG)
    k.lanes = WIDEST;
  k.interleave = k.lanes == 1 ? 0 : interleave_for(p, k.lanes);

  return k;
}

static cudaError_t launch(cs_conv1d_params k, cs_queue queue) {
  while (1 << k.row_shift < k.threads && (int64_t)k.lanes << k.row_shift < k.conv.channels)
    k.row_shift++;
  return cs_launch_conv1d(&k, queue);
}

/* Dense rows of any width start on 16 bytes again after eight of them, so eight make one aligned row. */
static bool fold_rows(const cs_conv1d *p, cs_conv1d_params *folded) {
  const int64_t width = p->channels;
  if (p->slots.data || width % WIDEST == 0 || width < WIDEST || width > CONVSTEP_MAX_SIZE / WIDEST ||
      p->rows < WIDEST || p->x.outer != width || p->y.outer != width || p->state.outer != LAG * width ||
      p->state_out.outer != LAG * width)
    return false;
  *folded =
      (cs_conv1d_params){*p, WIDEST, LAG, .plain = true, .period = (int)width, .threads = CS_CONV1D_THREADS};
  cs_conv1d *f = &folded->conv;
  f->rows /= WIDEST;
  f->channels *= WIDEST;
  f->x.outer = f->y.outer = f->channels;
  f->state.outer = f->state_out.outer = LAG * f->channels;
  return is_plain(f, WIDEST) && interleave_for(f, WIDEST) == LAG;
}

static void skip_rows(cs_conv1d *p, int64_t rows) {
  cs_channels *const tensors[] = {&p->x, &p->y, &p->state, &p->state_out};
  for (int i = 0; i < CS_COUNT(tensors); i++)
    tensors[i]->data =
        (char *)tensors[i]->data + rows * tensors[i]->outer * cs_element_bytes(tensors[i]->dtype);
  p->rows -= rows;
}

static const char *plan(const convstep_context *context, const cs_kernel *kernel, const cs_problem *problem,
                        cs_plan *plan) {
  const cs_conv1d *p = &problem->conv1d;
  return p->rows * cs_ceil_div(p->channels, CS_CONV1D_THREADS) > INT_MAX
             ? "the step needs more than 2^31 blocks"
             : NULL;
}

static convstep_status run(const convstep_context *context, const cs_kernel *kernel,
                           const cs_problem *problem, const cs_plan *plan) {
  cs_conv1d rest = problem->conv1d;
  cs_conv1d_params folded;
  cs_visit visit;
  CS_TRY(cs_cuda_enter(context, problem->stream, &visit));
  cudaError_t error = cudaSuccess;
  if (fold_rows(&rest, &folded)) {
    error = launch(folded, visit.queue);
    skip_rows(&rest, folded.conv.rows * WIDEST);
  }
  if (error == cudaSuccess && rest.rows > 0)
    error = launch(choose(visit.queue.device, &rest), visit.queue);
  return cs_cuda_leave(&visit, "conv1d", error);
}

const cs_kernel cs_cuda_conv1d = {.name = "stream", .operation = CONVSTEP_CONV1D, .plan = plan, .run = run};
