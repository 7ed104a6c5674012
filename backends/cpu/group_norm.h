/* The CPU's group_norm_silu: what its driver hands to the code in simd/. See core/moments.h for the method.
 */
#ifndef CS_CPU_GROUP_NORM_H
#define CS_CPU_GROUP_NORM_H

#include "cpu.h"
#include "element.h"
#include "moments.h"

/* An item is a part of a slab's pixels, with all channels if vectors lie across them, and else with one. */
typedef struct cs_group_norm_job {
  const cs_group_norm *p;
  const cs_simd *simd;
  bool across_channels;
  int workers;
  int64_t part_pixels, parts;
  int64_t line_pixels, x_step, y_step; /* see cs_spacing */
  cs_statistics statistics;
} cs_group_norm_job;

static inline float cs_origin_of(const cs_group_norm *p, int64_t slab, int64_t group) {
  const cs_norm *n = &p->norm;
  return cs_load(cs_element_at(&n->x, n->dtype, cs_slab_pixel(p, slab, 0), group * p->group_channels),
                 n->dtype, 0);
}

#endif
