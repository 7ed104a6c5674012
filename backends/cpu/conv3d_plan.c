/* The CPU's conv3d driver: it chooses the method and the tile by a cost model, and starts the team. */
#include <math.h>

#include "conv3d.h"

enum { MAX_ROWS = 16, MAX_COLUMNS = 128, MAX_PANEL_GROUPS = 64 };

typedef struct {
  bool winograd;
  int panels, rows, columns;
} tile_shape;

static cs_conv3d_job describe(const convstep_context *context, const cs_kernel *kernel, const cs_conv3d *p,
                              tile_shape tile) {
  const cs_processor *processor = context->state;
  const cs_microkernel *micro = cs_microkernel_of(kernel);
  const int64_t block_weight_bytes =
      (int64_t)cs_spatial_taps(p->weight.taps) * CS_BLOCK_WORDS * micro->channels * 4;
  cs_conv3d_job job = {
      .p = p,
      .simd = cs_simd_of(kernel),
      .micro = micro,
      .winograd = tile.winograd,
      .blocks = (int)cs_ceil_div(p->in_channels, cs_block_channels(micro)),
      .panels = (int)cs_ceil_div(p->out_channels, micro->channels),
      .blocks_at_once = (int)cs_clamp(processor->l2_bytes / 4 / block_weight_bytes, 1, CS_MAX_BLOCKS_AT_ONCE),
      .rows = tile.rows,
      .columns = tile.columns,
      .item_panels = tile.panels,
      .row_tiles = cs_ceil_div(p->size.row, tile.rows),
      .column_tiles = cs_ceil_div(p->size.column, tile.columns)};
  job.panel_groups = cs_ceil_div(job.panels, job.item_panels);
  cs_lay_out_scratch(&job);
  return job;
}

static int64_t count_items(const cs_conv3d_job *job) {
  return job->p->size.batch * job->row_tiles * job->column_tiles * job->panel_groups;
}

static double item_cycles(const cs_processor *processor, const cs_conv3d_job *job) {
  const double frames = (double)job->p->size.frame, outputs = (double)job->item_panels * job->micro->channels;
  const double inputs = (double)job->blocks * cs_block_channels(job->micro);
  const int points = cs_time_taps(job) * cs_points(job->p->weight.taps, job->winograd);
  const double stream_frames = frames + job->p->history_frames;
  const int run = job->winograd ? job->cells : job->line - 2, runs = job->winograd ? 1 : job->rows;
  /* What is left of a run may keep too few sums going to hide the multiplier's latency. */
  const int left = run % job->micro->pixels;
  const double length = run - left + (left ? fmax(left, 0.6 * job->micro->pixels) : 0);
  const double multiplying = frames * runs * length * points * inputs * outputs / job->micro->macs_per_cycle;

  /* In a plane, each end of a row costs a cache line, unless the next row goes on from there. */
  const int margin = job->p->sources[CS_X].channel != 1 && job->column_tiles > 1 ? CS_CACHE_LINE : 2;
  const double halo_tile = (job->rows + 2.0) * (job->columns + margin),
               pixels = (double)job->rows * job->columns;
  const double transforms = job->winograd ? pixels * (stream_frames * inputs * 1.5 + frames * outputs) : 0;
  const double moving =
      stream_frames * halo_tile * inputs * 0.6 + frames * pixels * outputs * 0.6 + transforms;
  const double weight_bytes = (double)points * job->blocks * CS_BLOCK_WORDS * 4 * outputs;
  const bool spills = job->scratch_words * 4 > processor->l2_bytes * 3 / 4;
  const double streaming =
      frames *
      (weight_bytes +
       (spills ? 4.0 * cs_time_taps(job) * (double)job->frame_words * job->item_panels / 4 : 0)) /
      12;
  return multiplying + moving + streaming;
}

static size_t weight_workspace(const cs_conv3d_job *job) {
  const cs_weight *weight = &job->p->weight;
  return weight->format ? 0 : cs_cpu_weight_bytes(job->micro, weight, job->winograd);
}

/* Takes the tile if it is quicker than the best so far. */
static void consider(const convstep_context *context, const cs_kernel *kernel, const cs_conv3d *p,
                     tile_shape tile, cs_conv3d_job *best, double *least) {
  cs_conv3d_job job = describe(context, kernel, p, tile);
  const int64_t items = count_items(&job), scratch_bytes = job.scratch_words * 4;
  const double each = item_cycles(context->state, &job);
  const int64_t affordable = (CONVSTEP_MAX_SCRATCH_BYTES - CS_ALIGNMENT) / scratch_bytes;
  job.workers = (int)cs_min(cs_min(items, affordable), cs_workers_for(context, each * (double)items));
  if (job.workers == 0)
    return;
  /* Threads never run in step, so the last item is partly waited for even when the count divides. */
  const double rounds = (double)cs_ceil_div(items, job.workers) + (job.workers > 1 ? 0.25 : 0);
  const double cycles = each * rounds + CS_PACKING_CYCLES * (double)weight_workspace(&job) / job.workers;
  if (cycles < *least) {
    *least = cycles;
    *best = job;
  }
}

/* Tiles cut the frame into equal parts, as nearly as the microkernel's granule allows. */
static double search(const convstep_context *context, const cs_kernel *kernel, const cs_conv3d *p,
                     bool winograd, cs_conv3d_job *best) {
  const cs_microkernel *micro = cs_microkernel_of(kernel);
  const int64_t panels = cs_ceil_div(p->out_channels, micro->channels);
  const int row_unit = winograd ? 2 : 1, column_unit = winograd ? 2 : micro->pixel_granule;
  double least = INFINITY;
  for (int most = MAX_COLUMNS; most >= 8; most -= most > 32 ? 16 : 8) {
    const int columns =
        (int)cs_round_up(cs_ceil_div(p->size.column, cs_ceil_div(p->size.column, most)), column_unit);
    for (int rows = row_unit; rows <= cs_min(MAX_ROWS, p->size.row + row_unit - 1);
         rows += rows < 4 ? row_unit : 2)
      for (int groups = 1; groups <= cs_min(cs_min(panels, MAX_PANEL_GROUPS), context->threads);
           groups *= 2) {
        const tile_shape tile = {winograd, (int)cs_ceil_div(panels, groups), rows, columns};
        consider(context, kernel, p, tile, best, &least);
      }
  }
  return least;
}

const char *cs_cpu_plan_conv3d(const convstep_context *context, const cs_kernel *kernel,
                               const cs_problem *problem, cs_plan *plan) {
  const cs_conv3d *p = &problem->conv3d;
  if (p->dtype != CONVSTEP_BF16 && cs_microkernel_of(kernel)->word_channels == 2)
    return "it takes bf16 only";
  cs_conv3d_job job, unused;
  if (isinf(search(context, kernel, p, false, &job)))
    return "one tile needs more than the largest workspace";
  /* Winograd must pay on the frame itself, so that the number of threads changes no bit. */
  if (cs_may_transform(cs_microkernel_of(kernel), p->math)) {
    convstep_context alone = *context;
    alone.threads = 1;
    if (search(&alone, kernel, p, true, &unused) < 0.9 * search(&alone, kernel, p, false, &unused))
      (void)search(context, kernel, p, true, &job);
  }
  plan->workspace_bytes = (size_t)(job.workers * job.scratch_words * 4) + weight_workspace(&job);
  CS_SAVE_PLAN(plan, job);
  return NULL;
}

void cs_cpu_print_conv3d(const cs_plan *plan, FILE *to) {
  cs_conv3d_job job;
  CS_LOAD_PLAN(plan, job);
  (void)fprintf(to, "%s, %d threads, %lld tiles of %d channels x %d rows x %d columns",
                job.winograd ? "Winograd F(2x2, 3x3)" : "direct", job.workers, (long long)count_items(&job),
                job.item_panels * job.micro->channels, job.rows, job.columns);
}

convstep_status cs_cpu_run_conv3d(const convstep_context *context, const cs_kernel *kernel,
                                  const cs_problem *problem, const cs_plan *plan) {
  const cs_conv3d *p = &problem->conv3d;
  cs_conv3d_job job;
  CS_LOAD_PLAN(plan, job);
  job.scratch = (uint32_t *)problem->workspace;
  if (p->weight.format) {
    const size_t skipped = job.winograd ? cs_cpu_weight_bytes(job.micro, &p->weight, false) : 0;
    job.weights = (const uint32_t *)((const char *)p->weight.view.data + skipped);
  } else {
    uint32_t *packed = job.scratch + job.workers * job.scratch_words;
    cs_cpu_pack_weights(context, kernel, &p->weight, job.winograd, job.workers, packed);
    job.weights = packed;
  }
  cs_run_tasks(context, job.workers, count_items(&job), cs_convolve_tile, &job);
  return CONVSTEP_OK;
}
