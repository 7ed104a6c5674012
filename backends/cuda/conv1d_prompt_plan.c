/* The row of the CUDA conv1d kernels for prompts: which of them runs, and how it cuts the work. */
#include <limits.h>

#include "conv1d.h"

enum {
  SHORTEST_PROMPT = 24,      /* in the mean; shorter rows spend more on their state than on their tokens */
  LONG_PROMPT = 256,         /* whose state counts for little */
  MOST_SEARCHED_ROWS = 1024, /* more take long to look through, and fill the device without being cut */
  THREADS_PER_PROCESSOR = 512,
  PREFETCHED_TOKENS = 16384, /* for each SM; from three times as many on, L2 drops them before their turn */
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
  const bool resumes =
      p->ring_positions.data || p->accepted_tokens.data || p->read_choice.data || p->write_choice.data;
  k.usual =
      p->taps <= CS_DECODE_TAPS && p->x.dtype != CONVSTEP_F32 && !resumes && (k.along_time || has_runs(p, 4));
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

/* Returns the number of parts in all. */
static int64_t cut_rows(const cs_device *device, cs_prompt_params *k) {
  const cs_conv1d *p = &k->conv;
  const bool packed = p->token_offsets.data != NULL;
  const bool whole_rows = p->x.data == p->y.data || (packed && p->rows > MOST_SEARCHED_ROWS);
  if (k->along_time) {
    const int walk = walk_shift(device, k, 64);
    k->lane_shift = (int)cs_clamp(ceil_log2(mean_length(p)) - walk, 2, WARP_SHIFT);
    k->part_shift = k->lane_shift + walk;
    k->slabs = cs_make_divisor(cs_ceil_div(p->channels, k->threads >> k->lane_shift));
  } else {
    k->lane_shift = (int)cs_min(ceil_log2(p->channels / k->width), BLOCK_SHIFT);
    /* Short walks keep the device evenly busy to the end, but only a cheap start leaves time for them. */
    const bool starts_cheaply = k->usual && !packed && !p->sequence_ids.data && p->tokens >= LONG_PROMPT;
    k->part_shift = BLOCK_SHIFT - k->lane_shift + walk_shift(device, k, starts_cheaply ? 16 : 32);
    if (whole_rows)
      make_segments(device, k);
    k->slabs = cs_make_divisor(cs_ceil_div(p->channels / k->width, 1 << k->lane_shift));
  }
  if (whole_rows)
    k->part_shift = CS_WHOLE_ROWS;
  k->searches = packed && !whole_rows;
  k->parts = cs_make_divisor(cs_ceil_div(p->tokens, 1 << k->part_shift));
  const int64_t parts = k->searches ? p->rows + (p->tokens >> k->part_shift) : p->rows * k->parts.value;
  /* A plan with more parts than an int holds is refused. */
  const int64_t along_a_channel = k->searches ? cs_min(parts, INT_MAX) : packed ? 1 : k->parts.value;
  k->adjacent_parts = cs_make_divisor(k->along_time ? along_a_channel : 1);
  return parts;
}

/* The same for bundles. Only the device knows their lengths. So most should fit one round, and each gets
 * parts enough for the mean length, and for one long row to fill the device. */
static int64_t cut_bundles(const cs_device *device, cs_prompt_params *k) {
  const cs_conv1d *p = &k->conv;
  k->bundled_rows = (int)cs_clamp(CS_BUNDLE_TOKENS * 3 / 4 / cs_max(mean_length(p), 1), 1, CS_BUNDLE_LANES);
  k->lane_shift = ceil_log2(CS_BUNDLE_LANES);
  k->slabs = cs_make_divisor(cs_ceil_div(p->channels, k->threads / CS_BUNDLE_LANES));
  const int64_t bundles = cs_ceil_div(p->rows, k->bundled_rows),
                rounds = cs_ceil_div(p->tokens, CS_BUNDLE_TOKENS);
  const int64_t filling =
      cs_ceil_div((int64_t)device->processors * THREADS_PER_PROCESSOR, (int64_t)k->slabs.value * k->threads);
  const int64_t parts =
      p->x.data == p->y.data ? 1 : cs_min(rounds, cs_max(cs_ceil_div(rounds, bundles), filling));
  k->parts = cs_make_divisor(parts);
  k->adjacent_parts = cs_make_divisor(cs_min(bundles * parts, INT_MAX));
  const int slab = k->threads / CS_BUNDLE_LANES;
  k->channels_ahead = device->processors * PREFETCHED_TOKENS / p->tokens / slab * slab;
  return bundles * parts;
}

static const char *plan(const convstep_context *context, const cs_kernel *kernel, const cs_problem *problem,
                        cs_plan *plan) {
  const cs_conv1d *p = &problem->conv1d;
  if (!context->forced_kernel && cs_can_stream(p) && mean_length(p) < SHORTEST_PROMPT)
    return "the rows are short";
  cs_prompt_params k = choose_kernel(p);
  /* Bundles share the cost of a start, which a long row pays for and a lone one cannot share. Row by row is
   * then quicker, unless y is x and time cannot be cut. */
  const bool bundles = k.along_time && k.usual && p->token_offsets.data && p->rows > 1 &&
                       (mean_length(p) < CS_BUNDLE_TOKENS || p->x.data == p->y.data);
  const int64_t parts = (bundles ? cut_bundles : cut_rows)(context->state, &k);
  if (parts > INT_MAX / k.slabs.value)
    return "the step needs more than 2^31 blocks";
  k.blocks = (unsigned)(parts * k.slabs.value);
  CS_SAVE_PLAN(plan, k);
  return NULL;
}

static void print(const cs_plan *plan, FILE *to) {
  cs_prompt_params k;
  CS_LOAD_PLAN(plan, k);
  (void)fprintf(to, "%u blocks of %d threads, %d lanes along %s, %d channels a thread, ", k.blocks, k.threads,
                1 << k.lane_shift, k.along_time ? "time" : "channels", k.width);
  if (k.bundled_rows)
    (void)fprintf(to, "bundles of %d rows in up to %d parts", k.bundled_rows, k.parts.value);
  else if (k.part_shift == CS_WHOLE_ROWS)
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
  const cudaError_t error = (k.bundled_rows ? cs_launch_conv1d_bundled
                             : k.along_time ? cs_launch_conv1d_along_time
                                            : cs_launch_conv1d_along_channels)(&k, visit.queue);
  return cs_cuda_leave(&visit, "conv1d", error);
}

const cs_kernel cs_cuda_conv1d_prompt = {
    .name = "prompt", .operation = CONVSTEP_CONV1D, .plan = plan, .print = print, .run = run};
