/* Lines of elements of any type and stride, to and from vectors of floats. */
#ifndef CS_LINE_H
#define CS_LINE_H

#include "element.h"
#include "vector.h"

typedef struct line {
  char *data;
  int64_t stride; /* in elements */
  convstep_dtype dtype;
} line;

FORCE_INLINE line line_at(const void *data, convstep_dtype dtype, int64_t offset, int64_t stride) {
  return (line){(char *)data + offset * cs_element_bytes(dtype), stride, dtype};
}

/* Kept out of the loops that call them. */
static __attribute__((noinline, unused)) floats gather_lanes(line from, int64_t first, int count) {
  floats value = {0};
  for (int lane = 0; lane < count; lane++)
    value[lane] = cs_load(from.data, from.dtype, (first + lane) * from.stride);
  return value;
}

static __attribute__((noinline, unused)) void scatter_lanes(line to, int64_t first, int count, floats value) {
  for (int lane = 0; lane < count; lane++)
    cs_store(to.data, to.dtype, (first + lane) * to.stride, value[lane]);
}

/* The vector from element `first` of a line that ends before `end`. Lanes past that are zeros. */
FORCE_INLINE floats load_lanes(line from, int64_t first, int64_t end) {
  if (__builtin_expect(from.stride != 1 || first + LANES > end, 0))
    return gather_lanes(from, first, (int)cs_min(LANES, end - first));
  if (from.dtype == CONVSTEP_F32)
    return load_floats((const float *)from.data + first);
  const uint16_t *source = (const uint16_t *)from.data + first;
#if LANES == 16
  if (from.dtype == CONVSTEP_F16)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)source));
#endif
  return widen(load_halves(source), from.dtype);
}

FORCE_INLINE void store_lanes(line to, int64_t first, int64_t end, floats value) {
  if (__builtin_expect(to.stride != 1 || first + LANES > end, 0))
    scatter_lanes(to, first, (int)cs_min(LANES, end - first), value);
  else if (to.dtype == CONVSTEP_F32)
    store((float *)to.data + first, (words)value);
#if LANES == 16
  else if (to.dtype == CONVSTEP_F16)
    _mm256_storeu_si256((__m256i *)((uint16_t *)to.data + first),
                        _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#endif
  else
    store_halves((uint16_t *)to.data + first, narrow(value, to.dtype));
}

/* `to` needs room for whole vectors, and gets zeros up to the end of the last. */
FORCE_INLINE void widen_line(float *to, line from, int count) {
  for (int i = 0; i < count; i += LANES)
    store(to + i, (words)load_lanes(from, i, count));
}

FORCE_INLINE float add_lanes(floats value) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++)
    sum += value[lane];
  return sum;
}

#endif
