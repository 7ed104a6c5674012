/* The CPU's norm_silu driver: an item is one row of a frame. */
#include "cpu.h"

typedef struct {
  const cs_norm *p;
  const cs_simd *simd;
  int workers;
} norm_job;

const char *cs_cpu_plan_norm_silu(const convstep_context *context, const cs_kernel *kernel,
                                  const cs_problem *problem, cs_plan *plan) {
  enum { CYCLES_PER_VALUE = 2 };
  const cs_norm *p = &problem->norm;
  const norm_job job = {
      p, cs_simd_of(kernel),
      cs_workers_for(context, CYCLES_PER_VALUE * (double)(cs_count_pixels(p->size) * p->channels))};
  CS_SAVE_PLAN(plan, job);
  return NULL;
}

void cs_cpu_print_norm_silu(const cs_plan *plan, FILE *to) {
  norm_job job;
  CS_LOAD_PLAN(plan, job);
  (void)fprintf(to, "%d threads", job.workers);
}

static void run_row(const void *argument, int64_t item, int worker) {
  const norm_job *job = argument;
  const cs_coord size = job->p->size;
  for (cs_coord at = cs_position_of(item * size.column, size); at.column < size.column;
       at.column += CS_NORM_SPAN)
    job->simd->norm_silu(job->p, at, (int)cs_min(CS_NORM_SPAN, size.column - at.column));
}

convstep_status cs_cpu_run_norm_silu(const convstep_context *context, const cs_kernel *kernel,
                                     const cs_problem *problem, const cs_plan *plan) {
  const cs_norm *p = &problem->norm;
  norm_job job;
  CS_LOAD_PLAN(plan, job);
  cs_run_tasks(context, job.workers, p->size.batch * p->size.frame * p->size.row, run_row, &job);
  return CONVSTEP_OK;
}
