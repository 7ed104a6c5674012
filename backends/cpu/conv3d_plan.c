/* The CPU's conv3d driver: it chooses the method and the tile by a cost model, and starts the team. */
#include <math.h>

#include "conv3d.h"

enum { MAX_ROWS = 16, MAX_COLUMNS = 128, MAX_PANEL_GROUPS = 64 };

static cs_conv3d_job describe(const convstep_context *context, const cs_kernel *kernel, const cs_conv3d *p,
                              const cs_plan *plan) {
  const cs_processor *processor = context->state;
  const cs_microkernel *micro = cs_microkernel_of(kernel);
  const int64_t block_weight_bytes = (int64_t)CS_DIRECT_POINTS * CS_BLOCK_WORDS * micro->channels * 4;
  cs_conv3d_job job = {
      .p = p,
      .lanes = cs_lanes_of(kernel),
      .micro = micro,
      .winograd = plan->transforms,
      .blocks = (int)cs_ceil_div(p->in_channels, cs_block_channels(micro)),
      .panels = (int)cs_ceil_div(p->out_channels, micro->channels),
      .blocks_at_once = (int)cs_clamp(processor->l2_bytes / 4 / block_weight_bytes, 1, CS_MAX_BLOCKS_AT_ONCE),
      .rows = plan->rows,
      .columns = plan->columns,
      .item_panels = plan->channels / micro->channels,
      .row_tiles = cs_ceil_div(p->size.row, plan->rows),
      .column_tiles = cs_ceil_div(p->size.column, plan->columns)};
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
  const int points = cs_points(job->winograd);
  const int run = job->winograd ? job->cells : job->line - 2, runs = job->winograd ? 1 : job->rows;
  /* What is left of a run may keep too few sums going to hide the multiplier's latency. */
  const int left = run % job->micro->pixels;
  const double length = run - left + (left ? fmax(left, 0.6 * job->micro->pixels) : 0);
  const double multiplying =
      frames * runs * length * 3 * points * inputs * outputs / job->micro->macs_per_cycle;

  /* In a plane, each end of a row costs a cache line, unless the next row goes on from there. */
  const int margin = job->p->sources[CS_X].channel != 1 && job->column_tiles > 1 ? CS_CACHE_LINE : 2;
  const double patch = (job->rows + 2.0) * (job->columns + margin), pixels = (double)job->rows * job->columns;
  const double transforms = job->winograd ? pixels * ((frames + 2) * inputs * 1.5 + frames * outputs) : 0;
  const double moving = (frames + 2) * patch * inputs * 0.6 + frames * pixels * outputs * 0.6 + transforms;
  const double weight_bytes = 3.0 * points * job->blocks * CS_BLOCK_WORDS * 4 * outputs;
  const bool spills = job->scratch_words * 4 > processor->l2_bytes * 3 / 4;
  const double streaming =
      frames * (weight_bytes + (spills ? 12.0 * (double)job->frame_words * job->item_panels / 4 : 0)) / 12;
  return multiplying + moving + streaming;
}

/* Takes `candidate` if it is quicker than the plan so far. */
static void consider(const convstep_context *context, const cs_kernel *kernel, const cs_conv3d *p,
                     cs_plan candidate, cs_plan *plan, double *least) {
  const cs_conv3d_job job = describe(context, kernel, p, &candidate);
  const int64_t items = count_items(&job), scratch_bytes = job.scratch_words * 4;
  const double each = item_cycles(context->state, &job);
  const int64_t affordable = (CONVSTEP_MAX_SCRATCH_BYTES - CS_ALIGNMENT) / scratch_bytes;
  candidate.workers = (int)cs_min(cs_min(items, affordable), cs_workers_for(context, each * (double)items));
  if (candidate.workers == 0)
    return;
  /* Threads never run in step, so the last item is partly waited for even when the count divides. */
  const double rounds = (double)cs_ceil_div(items, candidate.workers) + (candidate.workers > 1 ? 0.25 : 0);
  const size_t packed_bytes = p->weight.format ? 0 : cs_cpu_weight_bytes(job.micro, &p->weight, job.winograd);
  const double cycles = each * rounds + CS_PACKING_CYCLES * (double)packed_bytes / candidate.workers;
  if (cycles < *least) {
    *least = cycles;
    *plan = candidate;
    plan->workspace_bytes = (size_t)(candidate.workers * scratch_bytes) + packed_bytes;
  }
}

/* Tiles cut the frame into equal parts, as nearly as the microkernel's granule allows. */
static double search(const convstep_context *context, const cs_kernel *kernel, const cs_conv3d *p,
                     bool winograd, cs_plan *plan) {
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
        const cs_plan candidate = {.variant = -1,
                                   .transforms = winograd,
                                   .channels = (int)cs_ceil_div(panels, groups) * micro->channels,
                                   .rows = rows,
                                   .columns = columns};
        consider(context, kernel, p, candidate, plan, &least);
      }
  }
  return least;
}

const char *cs_cpu_plan_conv3d(const convstep_context *context, const cs_kernel *kernel,
                               const cs_problem *problem, cs_plan *plan) {
  const cs_conv3d *p = &problem->conv3d;
  if (p->dtype != CONVSTEP_BF16 && cs_microkernel_of(kernel)->word_channels == 2)
    return "it takes bf16 only";
  const double direct = search(context, kernel, p, false, plan);
  cs_plan fast;
  /* Winograd must pay on the frame itself, so that the number of threads changes no bit. */
  if (cs_may_transform(cs_microkernel_of(kernel), p->math)) {
    convstep_context alone = *context;
    alone.threads = 1;
    if (search(&alone, kernel, p, true, &fast) < 0.9 * search(&alone, kernel, p, false, &fast))
      (void)search(context, kernel, p, true, plan);
  }
  return isinf(direct) ? "one tile needs more than the largest workspace" : NULL;
}

convstep_status cs_cpu_run_conv3d(const convstep_context *context, const cs_kernel *kernel,
                                  const cs_problem *problem, const cs_plan *plan) {
  const cs_conv3d *p = &problem->conv3d;
  cs_conv3d_job job = describe(context, kernel, p, plan);
  job.scratch = (uint32_t *)problem->workspace;
  if (p->weight.format) {
    const size_t skipped = job.winograd ? cs_cpu_weight_bytes(job.micro, &p->weight, false) : 0;
    job.weights = (const uint32_t *)((const char *)p->weight.plain.data + skipped);
  } else {
    uint32_t *packed = job.scratch + plan->workers * job.scratch_words;
    cs_cpu_pack_weights(context, kernel, &p->weight, job.winograd, plan->workers, packed);
    job.weights = packed;
  }
  cs_run_tasks(context, plan->workers, count_items(&job), cs_convolve_tile, &job);
  return CONVSTEP_OK;
}
