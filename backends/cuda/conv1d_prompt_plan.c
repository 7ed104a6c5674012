/* The row of the CUDA conv1d kernels for prompts: which of them runs, and how it cuts the work. */
#include <limits.h>

#include "conv1d.h"

enum {
  SHORTEST_PROMPT = 24,      /* in the mean; shorter rows spend more on their state than on their tokens */
  LONG_PROMPT = 256,         /* whose state counts for little */
  MOST_SEARCHED_ROWS = 1024, /* more take long to look through, and fill the device without being cut */
  THREADS_PER_PROCESSOR = 512,
  WARP_SHIFT = 5,
  BLOCK_SHIFT = 7
};
static_assert(1 << BLOCK_SHIFT == CS_CONV1D_THREADS, "the usual block");

static int ceil_log2(int64_t value) { return value > 1 ? 64 - __builtin_clzll((uint64_t)value - 1) : 0; }

static int64_t mean_length(const cs_conv1d *p) { return cs_count_tokens(p) / p->rows; }

static bool has_runs(const cs_conv1d *p, int width) {
  return !cs_rounds_tokens(p) && p->channels % width == 0 && cs_runs_along_channels(&p->x, width) &&
         cs_runs_along_channels(&p->y, width);
}

static cs_prompt_params choose_kernel(const cs_conv1d *p) {
  cs_prompt_params k = {.conv = *p, .threads = CS_CONV1D_THREADS};
  k.along_time = p->x.inner == 1 && p->y.inner == 1 && !cs_rounds_tokens(p) && !p->sequence_ids.data;
  k.usual = p->taps <= CS_DECODE_TAPS && p->x.dtype != CONVSTEP_F32 && (k.along_time || has_runs(p, 4));
  k.width = k.along_time ? 1 : k.usual ? 4 : has_runs(p, 2) ? 2 : 1;
  return k;
}

/* How many tokens a thread should walk: enough to pay for its filter, unless that leaves the device idle. */
static int walk_shift(const cs_device *device, const cs_prompt_params *k, int longest) {
  const int64_t steps = cs_count_tokens(&k->conv) * (k->conv.channels / k->width);
  return ceil_log2(
      cs_clamp(steps / ((int64_t)device->processors * THREADS_PER_PROCESSOR) / 2, CS_PROMPT_BATCH, longest));
}

/* A block that has a whole row gets its parallelism from segments, and so has few lanes and many threads. The
 * lanes still cover 64 bytes, which is what memory delivers at a time. */
static void make_segments(const cs_device *device, cs_prompt_params *k) {
  enum { SKEW = 8 }; /* one packed row may be far longer than the mean */
  const cs_conv1d *p = &k->conv;
  const int64_t walkers = p->rows * (p->channels / k->width);
  const int64_t wanted = cs_max((int64_t)device->processors * THREADS_PER_PROCESSOR * 3 / 4 / walkers,
                                p->token_offsets.data ? SKEW : 1);
  const int segment_shift = ceil_log2(cs_min(wanted, cs_ceil_div(p->tokens, CS_PROMPT_BATCH)));
  const int least_lanes = ceil_log2(64 / (k->width * cs_element_bytes(p->x.dtype)));
  const int most_threads = ceil_log2(CS_PROMPT_MOST_THREADS);
  k->lane_shift = (int)cs_min(k->lane_shift, cs_clamp(most_threads - segment_shift, least_lanes,
                                                      segment_shift < 2 ? BLOCK_SHIFT : WARP_SHIFT));
  k->threads = 1 << cs_clamp(k->lane_shift + segment_shift, BLOCK_SHIFT, most_threads);
}

static const char *plan(const convstep_context *context, const cs_kernel *kernel, const cs_problem *problem,
                        cs_plan *plan) {
  const cs_conv1d *p = &problem->conv1d;
  const cs_device *device = context->state;
  const bool packed = p->token_offsets.data != NULL;
  if (!context->forced_kernel && cs_can_stream(p) && mean_length(p) < SHORTEST_PROMPT)
    return "the rows are short";

  cs_prompt_params k = choose_kernel(p);
  const bool whole_rows = p->x.data == p->y.data || (packed && p->rows > MOST_SEARCHED_ROWS);
  if (k.along_time) {
    const int walk = walk_shift(device, &k, 64);
    k.lane_shift = (int)cs_clamp(ceil_log2(mean_length(p)) - walk, 2, WARP_SHIFT);
    k.part_shift = k.lane_shift + walk + packed;
    k.slabs = (unsigned)cs_ceil_div(p->channels, k.threads >> k.lane_shift);
  } else {
    k.lane_shift = (int)cs_min(ceil_log2(p->channels / k.width), BLOCK_SHIFT);
    /* Short walks keep the device evenly busy to the end, but only a cheap start leaves time for them. */
    const bool starts_cheaply = k.usual && !packed && !p->sequence_ids.data && p->tokens >= LONG_PROMPT;
    k.part_shift = BLOCK_SHIFT - k.lane_shift + walk_shift(device, &k, starts_cheaply ? 16 : 32);
    if (whole_rows)
      make_segments(device, &k);
    k.slabs = (unsigned)cs_ceil_div(p->channels / k.width, 1 << k.lane_shift);
  }
  if (whole_rows)
    k.part_shift = CS_WHOLE_ROWS;
  k.searches = packed && !whole_rows;
  k.parts_per_row = (unsigned)cs_ceil_div(p->tokens, 1 << k.part_shift);
  const int64_t parts = k.searches ? p->rows + (p->tokens >> k.part_shift) : p->rows * k.parts_per_row;
  if (parts > INT_MAX / k.slabs)
    return "the step needs more than 2^31 blocks";
  k.blocks = (unsigned)parts * k.slabs;
  CS_SAVE_PLAN(plan, k);
  return NULL;
}

static void print(const cs_plan *plan, FILE *to) {
  cs_prompt_params k;
  CS_LOAD_PLAN(plan, k);
  (void)fprintf(to, "%u blocks of %d threads, %d lanes along %s, %d channels a thread, ", k.blocks, k.threads,
                1 << k.lane_shift, k.along_time ? "time" : "channels", k.width);
  if (k.part_shift == CS_WHOLE_ROWS)
    (void)fputs("whole rows", to);
  else
    (void)fprintf(to, "parts of %d tokens", 1 << k.part_shift);
}

static convstep_status run(const convstep_context *context, const cs_kernel *kernel,
                           const cs_problem *problem, const cs_plan *plan) {
  cs_prompt_params k;
  CS_LOAD_PLAN(plan, k);
  cs_visit visit;
  CS_TRY(cs_cuda_enter(context, problem->stream, &visit));
  return cs_cuda_leave(&visit, "conv1d", cs_launch_conv1d_prompt(&k, visit.queue));
}

const cs_kernel cs_cuda_conv1d_prompt = {
    .name = "prompt", .operation = CONVSTEP_CONV1D, .plan = plan, .print = print, .run = run};
