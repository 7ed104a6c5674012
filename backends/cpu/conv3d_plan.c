/* Chooses the method and the item of a conv3d step on the CPU, by a cost model. */
#include <math.h>

#include "conv3d.h"

/* ---- What an item costs one thread, in cycles ---- */

#define MOVING 0.5    /* for an element of the caller's, to or from its packed form */
#define PACKING 0.15  /* for a byte of packed weights */
#define FAULTING 0.6  /* for a byte of a workspace, whose pages may be new */
#define STREAMING 0.1 /* for a byte from beyond L2 */

static bool is_matrix_unit(const cs_microkernel *micro) { return micro->enter; }

static double macs_per_cycle(const cs_processor *processor, const cs_conv3d_job *job) {
  const bool is_slow_bf16 =
      job->micro->word_channels == 2 && !is_matrix_unit(job->micro) && !processor->is_zen;
  return job->micro->macs_per_cycle / (is_slow_bf16 ? 3.0 : 1);
}

/* The end of a run, with fewer sums, has more loads for each multiply. */
static double effective_length(const cs_microkernel *micro, int64_t run) {
  const int64_t length = cs_round_up(run, micro->pixel_granule);
  return (double)length + (length % micro->pixels ? 0.1 * micro->pixels : 0);
}

static double input_channels(const cs_conv3d_job *job) {
  return (double)job->blocks * cs_block_channels(job->micro);
}
static double output_channels(const cs_conv3d_job *job) {
  return (double)job->item_panels * job->micro->channels;
}

/* For one pass over the item's weights. */
static double weight_cycles(const cs_conv3d_job *job) {
  const double bytes = cs_count_taps(job->p->weight.taps) * input_channels(job) * output_channels(job) * 4 /
                       job->format->word_channels;
  return bytes * (job->packs_as_it_goes ? PACKING + STREAMING
                  : job->winograd.side  ? STREAMING / 2
                                        : STREAMING);
}

static double direct_cycles(const cs_processor *processor, const cs_conv3d_job *job) {
  const cs_direct_plan *d = &job->direct;
  const double frames = (double)job->p->size.frame, inputs = input_channels(job),
               outputs = output_channels(job);
  const double length = d->is_one_run ? effective_length(job->micro, d->rows * d->line - CS_HALO)
                                      : d->rows * effective_length(job->micro, d->columns);
  const double multiplying =
      length * cs_count_taps(job->p->weight.taps) * inputs * outputs / macs_per_cycle(processor, job);
  /* In a plane, each end of a row costs a cache line, unless the next row goes on from there. */
  const int margin = job->p->sources[CS_X].channel != 1 && d->column_tiles > 1 ? CS_CACHE_LINE : CS_HALO;
  const double packing = (double)(d->rows + CS_HALO) * (d->columns + margin) * inputs * MOVING;
  /* Past half of L2, what was prefetched is gone again before it is packed. */
  const bool spills = job->scratch_words * 4 > processor->l2_bytes / 2;
  const double spilling =
      spills ? 4.0 * cs_time_taps(job) * (double)d->frame_words * job->item_panels * STREAMING / 4 : 0;
  return (frames + job->p->history_frames) * packing * (spills ? 2 : 1) +
         frames * (multiplying + d->rows * d->columns * outputs * MOVING + spilling) +
         (double)cs_ceil_div(job->p->size.frame, d->frames) * weight_cycles(job);
}

static double winograd_cycles(const cs_processor *processor, const cs_conv3d_job *job) {
  const cs_winograd_plan *w = &job->winograd;
  const double span = w->side + CS_HALO, modes = span * span, inputs = input_channels(job),
               outputs = output_channels(job);
  const double taps = cs_time_taps(job) - cs_first_time_tap(job->p, (int)job->p->size.frame - 1);
  const double rows = (double)w->frames * w->cells, stream_rows = (w->frames + taps - 1) * w->cells;
  const double vector = job->simd->fma->macs_per_cycle / 2.0,
               passes = (double)cs_ceil_div(job->blocks, w->depth);
  const double multiplying = effective_length(job->micro, (int64_t)rows) * modes * taps * inputs * outputs /
                             macs_per_cycle(processor, job);
  const double filters = modes * taps * inputs * outputs * 3.5 / vector;
  const double pixels = modes * (stream_rows * inputs * 4 + rows * outputs * (3 + 2 * passes)) / vector;
  const double columns = w->cells * w->side + (job->p->sources[CS_X].channel != 1 ? CS_CACHE_LINE : CS_HALO);
  const double moving =
      ((w->frames + taps - 1) * span * inputs + w->frames * w->side * outputs) * columns * MOVING / 2;
  /* Each doubling of the scratch past half of L2, which the core's other thread may share, holds up the
   * multiplies. The rate is for one vector of 16, and suits both Zen 5 and a Xeon with AMX. */
  const double doublings = fmax(log2(8.0 * (double)job->scratch_words / (double)processor->l2_bytes), 0);
  const double spilling = doublings * 0.05 * rows * modes * taps * job->blocks * outputs;
  return multiplying + filters + pixels + moving + spilling + weight_cycles(job);
}

/* ---- The search ---- */

typedef struct {
  const cs_processor *processor;
  const convstep_context *context;
  cs_conv3d_job best;
  double cycles;
} search;

/* Takes the job if it is quicker than the best so far. */
static void consider(search *s, cs_conv3d_job *job) {
  cs_lay_out(job);
  const double each = (job->winograd.side ? winograd_cycles : direct_cycles)(s->processor, job);
  const int64_t scratch_bytes = job->scratch_words * 4,
                affordable = (CONVSTEP_MAX_SCRATCH_BYTES - CS_ALIGNMENT) / scratch_bytes;
  job->workers =
      (int)cs_min(cs_min(job->items, affordable), cs_workers_for(s->context, each * (double)job->items));
  if (job->workers == 0)
    return;
  /* Threads never run in step, so the last item is partly waited for even when the count divides. */
  const double rounds = (double)cs_ceil_div(job->items, job->workers) + (job->workers > 1 ? 0.25 : 0);
  const double cycles = each * rounds + FAULTING / 2 * (double)scratch_bytes +
                        (PACKING + STREAMING + FAULTING) * (double)cs_weight_workspace(job) / job->workers;
  if (cycles < s->cycles) {
    s->cycles = cycles;
    s->best = *job;
  }
}

/* The size of equal parts of at most `most`. */
static int even_part(int64_t whole, int64_t most) {
  return (int)cs_ceil_div(whole, cs_ceil_div(whole, most));
}

/* Packing for each item can pay only where there are few. */
static bool may_pack_as_it_goes(const cs_conv3d *p) {
  return !p->weight.format && cs_count_pixels(p->size) <= 4096;
}

/* The panels are shared out only for want of tiles. */
static void consider_tile(search *s, cs_conv3d_job job) {
  job.item_panels = job.panels;
  for (consider(s, &job); job.item_panels > 1 && job.items < 4L * s->context->threads; consider(s, &job))
    job.item_panels = (job.item_panels + 1) / 2;
}

static void search_tiles(search *s, cs_conv3d_job job) {
  enum { PIXELS_A_PASS = 256 };
  static const int widths[] = {CS_MAX_TILE_COLUMNS, 96, 64, 48, 32, 16},
                   heights[] = {16, 12, 8, 6, 4, 3, 2, 1};
  const cs_coord size = job.p->size;
  cs_direct_plan *d = &job.direct;
  for (int i = 0; i < CS_COUNT(widths); i++) {
    const int part = even_part(size.column, widths[i]);
    const int columns =
        (int)cs_min(cs_min(cs_round_up(part, job.micro->pixel_granule), widths[i]), size.column);
    if (columns == d->columns)
      continue;
    d->columns = columns;
    d->is_one_run = columns + CS_HALO < effective_length(job.micro, columns);
    d->rows = 0;
    for (int j = 0; j < CS_COUNT(heights); j++) {
      const int rows = even_part(size.row, heights[j]);
      if (rows == d->rows)
        continue;
      d->rows = rows;
      /* A small tile makes up for its size with frames, if there is room for them. */
      d->frames = even_part(size.frame, cs_ceil_div(PIXELS_A_PASS, (int64_t)rows * columns));
      consider_tile(s, job);
      if (isinf(s->cycles)) {
        d->frames = 1;
        consider_tile(s, job);
      }
    }
  }
}

/* `steps` are those of one product. */
static void search_runs(search *s, cs_conv3d_job job, int side, int steps) {
  enum { MOST_FRAMES = 6, MOST_CHANNELS = 256 };
  static const int product_rows[] = {288, 192, 144, 96, 72, 48, 36, 24};
  const cs_coord size = job.p->size;
  const int64_t frame_cells = cs_ceil_div(size.row, side) * cs_ceil_div(size.column, side);
  const int taps = cs_time_taps(&job) - cs_first_time_tap(job.p, (int)size.frame - 1);
  cs_winograd_plan *w = &job.winograd;
  *w = (cs_winograd_plan){side, .frames = even_part(size.frame, taps > 1 ? MOST_FRAMES : 1),
                          .depth = even_part(job.blocks, steps / taps)};
  for (int i = 0; i < CS_COUNT(product_rows); i++) {
    const int cells = even_part(frame_cells, product_rows[i] / w->frames);
    if (cells == w->cells)
      continue;
    w->cells = cells;
    for (int most = MOST_CHANNELS / job.micro->channels; most > 0; most = job.item_panels * 3 / 4) {
      job.item_panels = even_part(job.panels, most);
      consider(s, &job);
    }
  }
}

/* How a step is multiplied: by which microkernel, and in cells of which side, or directly. */
typedef struct {
  const cs_microkernel *micro;
  int side;
} method;

static search search_method(const convstep_context *context, const cs_kernel *kernel, const cs_conv3d *p,
                            method m) {
  search s = {context->state, context, .cycles = INFINITY};
  for (int as_it_goes = 0; as_it_goes <= may_pack_as_it_goes(p); as_it_goes++)
    if (m.side)
      for (int steps = CS_MAX_TIME_TAPS; steps <= CS_MAX_DEPTH; steps *= 2)
        search_runs(&s, cs_begin_job(kernel, p, m.micro, as_it_goes), m.side, steps);
    else
      search_tiles(&s, cs_begin_job(kernel, p, m.micro, as_it_goes));
  return s;
}

/* A larger cell magnifies the roundings of the sums more, and an fp32 y would show that. Its gate is 1e-5.
 * With 1024 input channels, a side of 4 gives 6e-6 and one of 6 gives 2e-5. */
static int largest_side(const cs_conv3d *p) {
  return p->y_dtype != CONVSTEP_F32 ? CS_MAX_CELL_SIDE : p->in_channels <= 2048 ? 4 : 2;
}

/* By the time of one thread, so that the number of threads changes no bit. */
static method choose_method(const convstep_context *context, const cs_kernel *kernel, const cs_conv3d *p) {
  const cs_microkernel *own = cs_microkernel_of(kernel), *fma = cs_simd_of(kernel)->fma;
  method best = {own};
  /* AMX multiplies faster than modes can be made and moved. */
  if (p->math != CONVSTEP_MATH_FAST || is_matrix_unit(own))
    return best;
  convstep_context alone = *context;
  alone.threads = 1;
  const method methods[] = {{own, 2}, {fma, 4}, {fma, CS_MAX_CELL_SIDE}};
  double least = 0.9 * search_method(&alone, kernel, p, best).cycles;
  for (int i = 0; i < CS_COUNT(methods) && methods[i].side <= largest_side(p); i++) {
    const double cycles = search_method(&alone, kernel, p, methods[i]).cycles;
    if (cycles < least) {
      least = cycles;
      best = methods[i];
    }
  }
  return best;
}

const char *cs_cpu_plan_conv3d(const convstep_context *context, const cs_kernel *kernel,
                               const cs_problem *problem, cs_plan *plan) {
  const cs_conv3d *p = &problem->conv3d;
  if (p->dtype != CONVSTEP_BF16 && cs_microkernel_of(kernel)->word_channels == 2)
    return "it takes bf16 only";
  const search s = search_method(context, kernel, p, choose_method(context, kernel, p));
  if (isinf(s.cycles))
    return "one tile needs more than the largest workspace";
  plan->workspace_bytes = cs_workspace_of(&s.best);
  CS_SAVE_PLAN(plan, s.best);
  return NULL;
}

void cs_cpu_print_conv3d(const cs_plan *plan, FILE *to) {
  cs_conv3d_job job;
  CS_LOAD_PLAN(plan, job);
  const cs_winograd_plan *w = &job.winograd;
  if (w->side)
    (void)fprintf(to, "Winograd F(%dx%d, 3x3) in %s", w->side, w->side,
                  job.micro->word_channels == 2 ? "bf16" : "fp32");
  (void)fprintf(to, "%s, %d threads, %lld items of %d channels x ", w->side ? "" : "direct", job.workers,
                (long long)job.items, job.item_panels * job.micro->channels);
  if (w->side)
    (void)fprintf(to, "%d frames x %d cells", w->frames, w->cells);
  else
    (void)fprintf(to, "%d rows x %d columns", job.direct.rows, job.direct.columns);
  (void)fputs(job.packs_as_it_goes ? ", which each pack their weights" : "", to);
}
