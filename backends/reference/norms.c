/* The definitions of the norms. */
#include <math.h>

#include "reference.h"

typedef struct {
  const void *problem;
  cs_finish *finish;
} norm_job;

static float value_at(const cs_volume *v, convstep_dtype dtype, cs_coord at, int64_t channel) {
  return cs_load(cs_element_at(v, dtype, at, channel), dtype, 0);
}

/* ---- norm_silu ---- */

static void norm_pixel(const void *argument, int64_t pixel, int worker) {
  const norm_job *job = argument;
  const cs_norm *p = job->problem;
  const cs_coord at = cs_position_of(pixel, p->size);
  const float channels = (float)p->channels;
  float squares = 0;
  for (int64_t c = 0; c < p->channels; c++)
    squares += value_at(&p->x, p->dtype, at, c) * value_at(&p->x, p->dtype, at, c);
  const float norm = p->has_epsilon            ? sqrtf(squares + channels * p->epsilon)
                     : sqrtf(squares) < 1e-12F ? 1e-12F
                                               : sqrtf(squares);
  for (int64_t c = 0; c < p->channels; c++) {
    const float gain = sqrtf(channels) * cs_gamma_of(p, at.batch, c), beta = cs_beta_of(p, at.batch, c);
    const float normed = value_at(&p->x, p->dtype, at, c) / norm * gain;
    cs_store_in_clip(&p->y, p->y_dtype, at, c,
                     job->finish(normed + beta, fabsf(normed) + fabsf(beta), (int)p->channels, p->silu));
  }
}

convstep_status cs_reference_norm(const convstep_context *context, const cs_norm *p, cs_finish *finish) {
  return cs_run_loop(context, (cs_loop){norm_pixel, &(norm_job){p, finish}, cs_count_pixels(p->size),
                                        (double)p->channels * CS_CYCLES_PER_ACTIVATION, 0, 1});
}

/* ---- group_norm_silu ---- */

/* The mean of (x - about)^power over a group, for a power of 1 or 2. In fp64, as it has millions of terms. */
static double group_moment(const cs_group_norm *p, int64_t slab, int64_t first_channel, double about,
                           int power) {
  double sum = 0;
  for (int64_t pixel = 0; pixel < p->slab_pixels; pixel++) {
    const cs_coord at = cs_slab_pixel(p, slab, pixel);
    for (int64_t c = first_channel; c < first_channel + p->group_channels; c++) {
      const double distance = value_at(&p->norm.x, p->norm.dtype, at, c) - about;
      sum += power == 2 ? distance * distance : distance;
    }
  }
  return sum / (double)(p->slab_pixels * p->group_channels);
}

static void norm_group(const void *argument, int64_t item, int worker) {
  /* A kernel's statistics may be off as a sum of this many terms in fp32 is: the deviation by that part of
   * itself, and the mean by that part of the deviation. */
  enum { TERMS = 128 };
  const norm_job *job = argument;
  const cs_group_norm *p = job->problem;
  const cs_norm *n = &p->norm;
  const int64_t slab = item / p->groups, first = item % p->groups * p->group_channels;
  const double mean = group_moment(p, slab, first, 0, 1);
  const double deviation = sqrt(group_moment(p, slab, first, mean, 2) + n->epsilon);
  for (int64_t pixel = 0; pixel < p->slab_pixels; pixel++) {
    const cs_coord at = cs_slab_pixel(p, slab, pixel);
    const cs_coord coarse = {at.batch, at.frame, at.row / p->row_repeats, at.column / p->column_repeats};
    for (int64_t c = first; c < first + p->group_channels; c++) {
      const float normed = (float)((value_at(&n->x, n->dtype, at, c) - mean) / deviation);
      const float gamma = cs_gamma_of(n, at.batch, c), beta = cs_beta_of(n, at.batch, c);
      float sum = normed * gamma + beta, size = (fabsf(normed) + 1) * fabsf(gamma) + fabsf(beta);
      if (p->scale.data) {
        const float scale = value_at(&p->scale, n->dtype, coarse, c);
        const float shift = value_at(&p->shift, n->dtype, coarse, c);
        sum = sum * scale + shift;
        size = size * fabsf(scale) + fabsf(shift);
      }
      cs_store_in_clip(&n->y, n->y_dtype, at, c, job->finish(sum, size, TERMS, n->silu));
    }
  }
}

convstep_status cs_reference_group_norm(const convstep_context *context, const cs_group_norm *p,
                                        cs_finish *finish) {
  const double values = (double)(p->slab_pixels * p->group_channels);
  return cs_run_loop(context, (cs_loop){norm_group, &(norm_job){p, finish}, p->slabs * p->groups,
                                        values * 2 * CS_CYCLES_PER_ACTIVATION, 0, 1});
}
