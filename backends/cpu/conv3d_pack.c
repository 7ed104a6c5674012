/* Packs conv3d weights into a microkernel's panels. Channels past the end are zeros. */
#include <string.h>

#include "conv3d.h"

enum { SIDE = CS_BLOCK_WORDS, MAX_DEPTH = 2 * CS_BLOCK_WORDS };

typedef struct {
  const cs_simd *simd;
  const cs_microkernel *micro;
  const cs_weight *weight;
  bool winograd;
  int64_t blocks;
  uint32_t *packed;
} pack_job;

size_t cs_cpu_weight_bytes(const cs_microkernel *micro, const cs_weight *weight, bool winograd) {
  return (size_t)(cs_round_up(weight->out_channels, micro->channels) * weight->taps.frames *
                  cs_points(weight->taps, winograd) *
                  cs_ceil_div(weight->in_channels, cs_block_channels(micro)) * CS_BLOCK_WORDS * 4);
}

/* Of one tap of one output channel within a block, in the weight's own type. */
static int64_t tap_bytes(const pack_job *job) {
  return (int64_t)cs_block_channels(job->micro) * cs_element_bytes(job->weight->dtype);
}

/* One output channel's weights for a block, as [tap][input channel]. */
static void read_filter(const pack_job *job, int64_t out, int64_t block, char *taps) {
  const cs_weight *w = job->weight;
  const int64_t depth = cs_block_channels(job->micro), first = block * depth;
  const int channels = out < w->out_channels ? (int)cs_min(depth, w->in_channels - first) : 0;
  const int count = cs_count_taps(w->taps);
  if (channels < depth)
    memset(taps, 0, (size_t)(count * tap_bytes(job)));
  const int run = cs_has_even_taps(w) ? count : w->taps.columns;
  for (int index = 0; channels > 0 && index < count; index += run) {
    const cs_tap tap = cs_tap_at(w->taps, index);
    job->simd->copy((cs_matrix){taps + index * tap_bytes(job), depth, 1},
                    cs_row_at(&w->view, w->dtype, (cs_coord){out, tap.frame, tap.row, 0}, first), w->dtype,
                    run, channels);
  }
}

/* Three taps to Winograd's four points, for `count` values side by side. */
static void transform(float *restrict u, const float *restrict g, int64_t count) {
  for (int64_t i = 0; i < count; i++) {
    u[i] = g[i];
    u[count + i] = (g[i] + g[2 * count + i] + g[count + i]) / 2;
    u[2 * count + i] = (g[i] + g[2 * count + i] - g[count + i]) / 2;
    u[3 * count + i] = g[2 * count + i];
  }
}

/* One time tap of such a filter, to [point][word]. */
static void make_words(const pack_job *job, const char *taps, void *words) {
  const int64_t depth = cs_block_channels(job->micro);
  const int values = (int)depth * cs_spatial_taps(job->weight->taps);
  const bool narrows = job->micro->word_channels == 2;
  if (narrows && !job->winograd) {
    memcpy(words, taps, (size_t)values * sizeof(uint16_t));
    return;
  }
  float wide[CS_WINOGRAD_POINTS * MAX_DEPTH], across[12 * MAX_DEPTH];
  job->simd->widen(job->winograd ? wide : words, taps, job->weight->dtype, values);
  if (!job->winograd)
    return;
  for (int64_t row = 0; row < CS_FILTER_SIDE; row++)
    transform(across + 4 * row * depth, wide + CS_FILTER_SIDE * row * depth, depth);
  transform(narrows ? wide : words, across, 4 * depth);
  if (narrows)
    job->simd->narrow(words, wide, NULL, CONVSTEP_BF16, (int)(CS_WINOGRAD_POINTS * depth));
}

/* The squares of one block and sixteen output channels. */
static void pack_block(const void *argument, int64_t item, int worker) {
  const pack_job *job = argument;
  const int64_t width = job->micro->channels, step_words = CS_BLOCK_WORDS * width;
  const cs_taps extent = job->weight->taps;
  const int64_t points = cs_points(extent, job->winograd);
  const int64_t first = item / job->blocks * SIDE, block = item % job->blocks;
  const int64_t point_words = job->winograd ? extent.frames * job->blocks * step_words : step_words;
  _Alignas(64) char taps[SIDE][CS_MAX_CONV3D_TAPS * CS_BLOCK_WORDS * 4];
  for (int n = 0; n < SIDE; n++)
    read_filter(job, first + n, block, taps[n]);
  for (int64_t kt = 0; kt < extent.frames; kt++) {
    float words[SIDE][CS_WINOGRAD_POINTS + 1][SIDE]; /* the spare point spreads the cache sets */
    for (int n = 0; n < SIDE; n++)
      make_words(job, taps[n] + kt * cs_spatial_taps(extent) * tap_bytes(job), words[n]);
    const int64_t steps = first / width * extent.frames * job->blocks * points +
                          (kt * job->blocks + block) * (job->winograd ? 1 : points);
    uint32_t *to = job->packed + steps * step_words + first % width / SIDE * CS_SQUARE_WORDS;
    for (int point = 0; point < points; point++)
      for (int word = 0; word < CS_BLOCK_WORDS; word++)
        for (int n = 0; n < SIDE; n++)
          memcpy(to + point * point_words + word * SIDE + n, &words[n][point][word], sizeof *to);
  }
}

void cs_cpu_pack_weights(const convstep_context *context, const cs_kernel *kernel, const cs_weight *weight,
                         bool winograd, int workers, void *buffer) {
  const cs_microkernel *micro = cs_microkernel_of(kernel);
  const pack_job job = {cs_simd_of(kernel),
                        micro,
                        weight,
                        winograd,
                        cs_ceil_div(weight->in_channels, cs_block_channels(micro)),
                        buffer};
  cs_run_tasks(context, workers, cs_round_up(weight->out_channels, micro->channels) / SIDE * job.blocks,
               pack_block, &job);
}

/* A caller's packed weight holds the direct form, and after it Winograd's if fast math may use it. */
size_t cs_cpu_packed_bytes(const cs_kernel *kernel, const cs_weight *weight) {
  const cs_microkernel *micro = cs_microkernel_of(kernel);
  return cs_cpu_weight_bytes(micro, weight, false) +
         (cs_may_transform(micro, weight->math) ? cs_cpu_weight_bytes(micro, weight, true) : 0);
}

convstep_status cs_cpu_pack(const convstep_context *context, const cs_kernel *kernel, const cs_weight *weight,
                            void *buffer, void *stream) {
  const size_t direct_bytes = cs_cpu_weight_bytes(cs_microkernel_of(kernel), weight, false);
  const int workers = cs_workers_for(context, CS_PACKING_CYCLES * (double)direct_bytes);
  cs_cpu_pack_weights(context, kernel, weight, false, workers, buffer);
  if (cs_may_transform(cs_microkernel_of(kernel), weight->math))
    cs_cpu_pack_weights(context, kernel, weight, true, workers, (char *)buffer + direct_bytes);
  return CONVSTEP_OK;
}
