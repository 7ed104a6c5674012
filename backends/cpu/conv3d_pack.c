/* Packs conv3d weights into a microkernel's panels. Channels past the end are zeros. */
#include "conv3d.h"
#include "element.h"

typedef struct {
  const cs_microkernel *micro;
  const cs_weight *weight;
  bool winograd;
  int64_t blocks;
  uint32_t *packed;
} pack_job;

static int points_of(bool winograd) { return winograd ? CS_WINOGRAD_POINTS : CS_DIRECT_POINTS; }

size_t cs_cpu_weight_bytes(const cs_microkernel *micro, const cs_weight *weight, bool winograd) {
  return (size_t)(cs_round_up(weight->out_channels, micro->channels) * 3 * points_of(winograd) *
                  cs_ceil_div(weight->in_channels, cs_block_channels(micro)) * CS_BLOCK_WORDS * 4);
}

/* Three taps to Winograd's four points. */
static void transform(const float *g, int64_t step, float *u, int64_t point_step) {
  u[0] = g[0];
  u[point_step] = (g[0] + g[2 * step] + g[step]) / 2;
  u[2 * point_step] = (g[0] + g[2 * step] - g[step]) / 2;
  u[3 * point_step] = g[2 * step];
}

static void read_filter(const pack_job *job, int64_t out, int64_t in, int kt,
                        float points[CS_WINOGRAD_POINTS]) {
  const cs_weight *w = job->weight;
  float taps[9] = {0}, across[12];
  if (out < w->out_channels && in < w->in_channels) {
    const uint16_t *filter = cs_at(&w->plain, out, in, kt, 0, 0);
    for (int kh = 0; kh < 3; kh++)
      for (int kw = 0; kw < 3; kw++)
        taps[3 * kh + kw] = cs_load(filter, w->dtype, kh * w->plain.row + kw * w->plain.column);
  }
  if (!job->winograd) {
    memcpy(points, taps, sizeof taps);
    return;
  }
  for (int64_t kh = 0; kh < 3; kh++)
    transform(taps + 3 * kh, 1, across + 4 * kh, 1);
  for (int column = 0; column < 4; column++)
    transform(across + column, 4, points + column, 4);
}

/* One block of one panel. */
static void pack_block(const void *argument, int64_t item, int worker) {
  const pack_job *job = argument;
  const int width = job->micro->channels, depth = job->micro->word_channels,
            points = points_of(job->winograd);
  const int64_t panel = item / job->blocks, block = item % job->blocks,
                step_words = (int64_t)CS_BLOCK_WORDS * width;
  const int64_t point_words = job->winograd ? 3 * job->blocks * step_words : step_words;
  for (int kt = 0; kt < 3; kt++) {
    const int64_t steps =
        panel * 3 * job->blocks * points + (kt * job->blocks + block) * (job->winograd ? 1 : points);
    for (int word = 0; word < CS_BLOCK_WORDS; word++)
      for (int n = 0; n < width; n++) {
        float values[2][CS_WINOGRAD_POINTS];
        const int64_t out = panel * width + n, in = (block * CS_BLOCK_WORDS + word) * depth;
        read_filter(job, out, in, kt, values[0]);
        if (depth == 2)
          read_filter(job, out, in + 1, kt, values[1]);
        uint32_t *to = job->packed + steps * step_words + (int64_t)word * width + n;
        for (int point = 0; point < points; point++)
          to[point * point_words] =
              depth == 2 ? cs_round_bf16(values[0][point]) | (uint32_t)cs_round_bf16(values[1][point]) << 16
                         : cs_float_bits(values[0][point]);
      }
  }
}

void cs_cpu_pack_weights(const convstep_context *context, const cs_microkernel *micro,
                         const cs_weight *weight, bool winograd, void *buffer) {
  const pack_job job = {micro, weight, winograd, cs_ceil_div(weight->in_channels, cs_block_channels(micro)),
                        buffer};
  const int workers = cs_workers_for(context, 2.0 * (double)cs_cpu_weight_bytes(micro, weight, winograd));
  cs_run_tasks(workers, cs_ceil_div(weight->out_channels, micro->channels) * job.blocks, pack_block, &job);
}

/* A caller's packed weight holds the direct form, and after it Winograd's if fast math may use it. */
size_t cs_cpu_packed_bytes(const cs_kernel *kernel, const cs_weight *weight) {
  const cs_microkernel *micro = cs_microkernel_of(kernel);
  return cs_cpu_weight_bytes(micro, weight, false) +
         (weight->math == CONVSTEP_MATH_FAST ? cs_cpu_weight_bytes(micro, weight, true) : 0);
}

convstep_status cs_cpu_pack(const convstep_context *context, const cs_kernel *kernel, const cs_weight *weight,
                            void *buffer, void *stream) {
  const cs_microkernel *micro = cs_microkernel_of(kernel);
  cs_cpu_pack_weights(context, micro, weight, false, buffer);
  if (weight->math == CONVSTEP_MATH_FAST)
    cs_cpu_pack_weights(context, micro, weight, true,
                        (char *)buffer + cs_cpu_weight_bytes(micro, weight, false));
  return CONVSTEP_OK;
}
