/* The CPU's group_norm_silu driver. The parts do not depend on the threads, so neither do the bits. */
#include "group_norm.h"

static int64_t count_group_parts(const cs_group_norm_job *job) {
  return job->across_channels ? job->parts : job->parts * job->p->group_channels;
}

const char *cs_cpu_plan_group_norm_silu(const convstep_context *context, const cs_kernel *kernel,
                                        const cs_problem *problem, cs_plan *plan) {
  const cs_group_norm *p = &problem->group_norm;
  const cs_norm *n = &p->norm;
  const cs_spacing x = cs_spacing_of(&n->x, n->size), y = cs_spacing_of(&n->y, n->size);
  cs_group_norm_job job = {.p = p,
                           .simd = cs_simd_of(kernel),
                           .across_channels = n->x.channel == 1,
                           .workers =
                               cs_workers_for(context, (double)(cs_count_pixels(n->size) * n->channels)),
                           .line_pixels = cs_min(cs_min(x.pixels, y.pixels), p->slab_pixels),
                           .x_step = x.step,
                           .y_step = y.step};
  /* Enough parts for many threads, each long enough to pay for its start. */
  job.part_pixels = job.across_channels ? cs_clamp(cs_round_up(p->slab_pixels / 64, 128), 128, 4096) : 65536;
  job.parts = cs_ceil_div(p->slab_pixels, job.part_pixels);
  plan->workspace_bytes = cs_statistics_bytes(p, count_group_parts(&job));
  CS_SAVE_PLAN(plan, job);
  return NULL;
}

void cs_cpu_print_group_norm_silu(const cs_plan *plan, FILE *to) {
  cs_group_norm_job job;
  CS_LOAD_PLAN(plan, job);
  (void)fprintf(to, "%d threads, vectors along the %s, parts of %d pixels", job.workers,
                job.across_channels ? "channels" : "rows", (int)job.part_pixels);
}

static void map_group(const void *argument, int64_t item, int worker) {
  const cs_group_norm_job *job = argument;
  const cs_group_norm *p = job->p;
  const int64_t slab = item / p->groups, group = item % p->groups, parts = count_group_parts(job);
  const int64_t batch = cs_slab_pixel(p, slab, 0).batch;
  cs_moments total = {0};
  for (int64_t part = 0; part < parts; part++)
    total = cs_add_moments(total, job->statistics.moments[item * parts + part]);
  const cs_standardizer standardizer = cs_standardizer_of(p, total, cs_origin_of(p, slab, group));
  for (int64_t c = group * p->group_channels; c < (group + 1) * p->group_channels; c++)
    cs_set_map(job->statistics.maps, slab * p->norm.channels + c, standardizer,
               cs_gamma_of(&p->norm, batch, c), cs_beta_of(&p->norm, batch, c));
}

convstep_status cs_cpu_run_group_norm_silu(const convstep_context *context, const cs_kernel *kernel,
                                           const cs_problem *problem, const cs_plan *plan) {
  enum { CYCLES_PER_PART = 4, CYCLES_PER_CHANNEL = 20 };
  const cs_group_norm *p = &problem->group_norm;
  cs_group_norm_job job;
  CS_LOAD_PLAN(plan, job);
  job.statistics = cs_statistics_in(p, problem->workspace);
  const int64_t items = p->slabs * job.parts * (job.across_channels ? 1 : p->norm.channels);
  const int64_t groups = p->slabs * p->groups;
  const int64_t group_cycles =
      CYCLES_PER_PART * count_group_parts(&job) + CYCLES_PER_CHANNEL * p->group_channels;
  cs_run_tasks(context, job.workers, items, job.simd->measure_groups, &job);
  cs_run_tasks(context, cs_workers_for(context, (double)(groups * group_cycles)), groups, map_group, &job);
  cs_run_tasks(context, job.workers, items, job.simd->normalize_groups, &job);
  return CONVSTEP_OK;
}
