/* GroupNorm's statistics, as the CPU and CUDA kernels take them. Each makes three rounds:
 *
 *   x --> tallies --> moments of each part of a group --> an affine map for each channel --> y
 *
 * A plain sum of squares in fp32 loses the variance once the mean is large. So a tally sums only a few dozen
 * values, as their distances from a pivot near their mean. Moments are in fp64 and about one origin for the
 * whole group, its first value, so they simply add up. They are added in an order that the plan fixes. */
#ifndef CS_MOMENTS_H
#define CS_MOMENTS_H

#include <math.h>

#include "norm_problem.h"

/* The sums of value - pivot and of its square. */
typedef struct cs_tally {
  float count, pivot, sum, squares;
} cs_tally;

/* The sums of value - origin and of its square. */
typedef struct cs_moments {
  double sum, squares;
} cs_moments;

CS_INLINE cs_moments cs_add_moments(cs_moments a, cs_moments b) {
  const cs_moments total = {a.sum + b.sum, a.squares + b.squares};
  return total;
}

CS_INLINE cs_moments cs_moments_of(cs_tally tally, float origin) {
  const double distance = (double)tally.pivot - origin, sum = tally.sum + tally.count * distance;
  const cs_moments moments = {sum, tally.squares + distance * (tally.sum + sum)};
  return moments;
}

/* GroupNorm(x) * gamma + beta = (x - center) * gain + offset. Each has a value for every slab and channel. */
typedef struct cs_affine_maps {
  float *center, *gain, *offset;
} cs_affine_maps;

/* The workspace: the maps, and then the moments as [slab][group][part]. */
typedef struct cs_statistics {
  cs_affine_maps maps;
  cs_moments *moments;
} cs_statistics;

CS_INLINE int64_t cs_map_length(const cs_group_norm *p) {
  return cs_round_up(p->slabs * p->norm.channels, 16);
}

CS_INLINE size_t cs_statistics_bytes(const cs_group_norm *p, int64_t group_parts) {
  return 3 * (size_t)cs_map_length(p) * sizeof(float) +
         (size_t)(p->slabs * p->groups * group_parts) * sizeof(cs_moments);
}

CS_INLINE cs_statistics cs_statistics_in(const cs_group_norm *p, void *workspace) {
  float *maps = (float *)workspace;
  const int64_t length = cs_map_length(p);
  const cs_statistics statistics = {{maps, maps + length, maps + 2 * length},
                                    (cs_moments *)(maps + 3 * length)};
  return statistics;
}

/* What a group's channels share. `excess` is center - mean, which fp32 could not hold within the center. */
typedef struct cs_standardizer {
  float center, excess, inverse_deviation;
} cs_standardizer;

CS_INLINE cs_standardizer cs_standardizer_of(const cs_group_norm *p, cs_moments total, float origin) {
  const double count = (double)(p->slab_pixels * p->group_channels), distance = total.sum / count;
  const double variance = total.squares / count - distance * distance, mean = origin + distance;
  const cs_standardizer standardizer = {(float)mean, (float)((float)mean - mean),
                                        (float)(1 / sqrt((variance < 0 ? 0 : variance) + p->norm.epsilon))};
  return standardizer;
}

CS_INLINE void cs_set_map(cs_affine_maps maps, int64_t index, cs_standardizer group, float gamma,
                          float beta) {
  const float gain = group.inverse_deviation * gamma;
  maps.center[index] = group.center;
  maps.gain[index] = gain;
  maps.offset[index] = beta + group.excess * gain;
}

#endif
