/* The CPU's conv1d driver: items of a few rows and a span of channels. */
#include "cpu.h"

typedef struct {
  const cs_conv1d *p;
  const cs_lanes *lanes;
  const cs_plan *plan;
  bool streams;
} conv1d_job;

static double count_values(const cs_conv1d *p) {
  return (double)p->channels *
         (p->token_offsets.data ? (double)(p->rows + p->tokens) : (double)p->rows * p->tokens);
}

const char *cs_cpu_plan_conv1d(const convstep_context *context, const cs_kernel *kernel,
                               const cs_problem *problem, cs_plan *plan) {
  /* An item widens its weights first, which enough rows must pay for. */
  enum { CYCLES_PER_VALUE = 3, MOST_ROWS = 256, ITEMS_PER_WORKER = 2 };
  const cs_conv1d *p = &problem->conv1d;
  plan->workers = cs_workers_for(context, CYCLES_PER_VALUE * count_values(p));
  plan->channels = (int)cs_min(p->channels, CS_CONV1D_SPAN);
  const int64_t row_parts =
      cs_ceil_div((int64_t)ITEMS_PER_WORKER * plan->workers, cs_ceil_div(p->channels, plan->channels));
  plan->rows = (int)cs_min(cs_ceil_div(p->rows, plan->workers > 1 ? row_parts : 1), MOST_ROWS);
  return NULL;
}

static void run_item(const void *argument, int64_t item, int worker) {
  const conv1d_job *job = argument;
  const int64_t spans = cs_ceil_div(job->p->channels, job->plan->channels);
  const int64_t row = item / spans * job->plan->rows, channel = item % spans * job->plan->channels;
  job->lanes->conv1d(job->p, row, cs_min(job->plan->rows, job->p->rows - row), channel,
                     (int)cs_min(job->plan->channels, job->p->channels - channel), job->streams);
}

convstep_status cs_cpu_run_conv1d(const convstep_context *context, const cs_kernel *kernel,
                                  const cs_problem *problem, const cs_plan *plan) {
  const cs_conv1d *p = &problem->conv1d;
  const cs_processor *processor = context->state;
  /* A line that has just been read needs no second read to be written, so in place there is no gain. */
  const bool streams = p->state.data != p->state_out.data && p->x.data != p->y.data &&
                       16 * count_values(p) > (double)processor->last_cache_bytes;
  const conv1d_job job = {p, cs_lanes_of(kernel), plan, streams};
  cs_run_tasks(context, plan->workers,
               cs_ceil_div(p->rows, plan->rows) * cs_ceil_div(p->channels, plan->channels), run_item, &job);
  return CONVSTEP_OK;
}
