/* The CPU's conv1d driver: items of a few rows and a span of channels, and in a prompt a part of their
 * tokens. */
#include "cpu.h"

typedef struct {
  const cs_conv1d *p;
  const cs_simd *simd;
  int workers;
  int rows, channels;   /* of an item */
  bool bypasses_caches; /* the outputs are too large to be worth caching */
  bool is_prompt;
  int parts; /* that each row's tokens are cut into */
} conv1d_job;

enum { ITEMS_PER_WORKER = 2 };

/* One row may hold nearly all of a packed batch, so its items alone should keep the workers busy. They come
 * from cutting time, unless y is x: a part would then overwrite the history of the next. */
static void cut_prompt(conv1d_job *job) {
  enum { LEAST_TOKENS = 128, LEAST_CHANNELS = 32 };
  const cs_conv1d *p = job->p;
  const int64_t items = job->workers > 1 ? cs_ceil_div((int64_t)ITEMS_PER_WORKER * job->workers,
                                                       p->token_offsets.data ? 1 : p->rows)
                                         : 1;
  if (p->x.data != p->y.data)
    job->parts = (int)cs_min(cs_ceil_div(items, cs_ceil_div(p->channels, CS_PROMPT_SPAN)),
                             cs_ceil_div(p->tokens, LEAST_TOKENS));
  const int64_t share = cs_ceil_div(p->channels, cs_ceil_div(items, job->parts));
  job->channels = (int)cs_min(cs_round_up(share, LEAST_CHANNELS), CS_PROMPT_SPAN);
}

const char *cs_cpu_plan_conv1d(const convstep_context *context, const cs_kernel *kernel,
                               const cs_problem *problem, cs_plan *plan) {
  /* An item widens its weights first, which enough rows must pay for. */
  enum { CYCLES_PER_VALUE = 3, MOST_ROWS = 256, SHORTEST_PROMPT = 8 };
  const cs_conv1d *p = &problem->conv1d;
  const cs_processor *processor = context->state;
  const double values = (double)p->channels *
                        (p->token_offsets.data ? (double)(p->rows + p->tokens) : (double)p->rows * p->tokens);
  conv1d_job job = {p, cs_simd_of(kernel), .parts = 1};
  job.workers = cs_workers_for(context, CYCLES_PER_VALUE * values);
  job.channels = (int)cs_min(p->channels, CS_CONV1D_SPAN);
  job.is_prompt = !cs_is_decode(p) || cs_count_tokens(p) >= SHORTEST_PROMPT * p->rows;
  if (job.is_prompt)
    cut_prompt(&job);
  const int64_t row_parts = cs_ceil_div((int64_t)ITEMS_PER_WORKER * job.workers,
                                        job.parts * cs_ceil_div(p->channels, job.channels));
  job.rows = (int)cs_min(cs_ceil_div(p->rows, job.workers > 1 ? row_parts : 1), MOST_ROWS);
  /* A line that has just been read needs no second read to be written, so in place there is no gain. */
  job.bypasses_caches = !job.is_prompt && p->state.data != p->state_out.data && p->x.data != p->y.data &&
                        16 * values > (double)processor->last_cache_bytes;
  CS_SAVE_PLAN(plan, job);
  return NULL;
}

void cs_cpu_print_conv1d(const cs_plan *plan, FILE *to) {
  conv1d_job job;
  CS_LOAD_PLAN(plan, job);
  (void)fprintf(to, "%d threads, items of %d rows and %d channels%s", job.workers, job.rows, job.channels,
                job.bypasses_caches ? ", non-temporal stores" : "");
  if (job.is_prompt)
    (void)fprintf(to, ", prompts in %d parts", job.parts);
}

static void run_item(const void *argument, int64_t item, int worker) {
  const conv1d_job *job = argument;
  const int64_t spans = cs_ceil_div(job->p->channels, job->channels);
  const int64_t row = item / spans / job->parts * job->rows, channel = item % spans * job->channels;
  const int64_t rows = cs_min(job->rows, job->p->rows - row);
  const int channels = (int)cs_min(job->channels, job->p->channels - channel);
  if (job->is_prompt)
    job->simd->conv1d_prompt(job->p, row, rows, channel, channels, (int)(item / spans % job->parts),
                             job->parts);
  else
    job->simd->conv1d(job->p, row, rows, channel, channels, job->bypasses_caches);
}

convstep_status cs_cpu_run_conv1d(const convstep_context *context, const cs_kernel *kernel,
                                  const cs_problem *problem, const cs_plan *plan) {
  const cs_conv1d *p = &problem->conv1d;
  conv1d_job job;
  CS_LOAD_PLAN(plan, job);
  cs_run_tasks(context, job.workers,
               cs_ceil_div(p->rows, job.rows) * job.parts * cs_ceil_div(p->channels, job.channels), run_item,
               &job);
  return CONVSTEP_OK;
}
