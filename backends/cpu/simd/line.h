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

/* How many of a line's first `count` elements load_vector() and store_vector() can take. Loops over those
 * come first and apart, since a call in a loop would cost it all its vector registers. */
FORCE_INLINE int in_whole_vectors(line of, int count) { return of.stride == 1 ? count - count % LANES : 0; }

FORCE_INLINE floats load_vector(line from, int64_t first) {
  if (from.dtype == CONVSTEP_F32)
    return load_floats((const float *)from.data + first);
  const uint16_t *source = (const uint16_t *)from.data + first;
#if LANES == 16
  if (from.dtype == CONVSTEP_F16)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)source));
#elif LANES == 8
  if (from.dtype == CONVSTEP_F16)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)source));
#endif
  return widen(load_halves(source), from.dtype);
}

FORCE_INLINE void store_vector(line to, int64_t first, floats value) {
  if (to.dtype == CONVSTEP_F32)
    store((float *)to.data + first, (words)value);
#if LANES == 16
  else if (to.dtype == CONVSTEP_F16)
    _mm256_storeu_si256((__m256i *)((uint16_t *)to.data + first),
                        _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif LANES == 8
  else if (to.dtype == CONVSTEP_F16)
    _mm_storeu_si128((__m128i *)((uint16_t *)to.data + first),
                     _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#endif
  else
    store_halves((uint16_t *)to.data + first, narrow(value, to.dtype));
}

/* The same for any stride, and for a line that ends at `end`. Lanes past that are zeros. */
static __attribute__((noinline, unused)) floats load_lanes(line from, int64_t first, int64_t end) {
  if (from.stride == 1 && first + LANES <= end)
    return load_vector(from, first);
  words bits = {0};
  for (int lane = 0; lane < cs_min(LANES, end - first); lane++)
    if (from.dtype == CONVSTEP_F32)
      bits[lane] = cs_float_bits(((const float *)from.data)[(first + lane) * from.stride]);
    else
      bits[lane] = (uint32_t)((const uint16_t *)from.data)[(first + lane) * from.stride] << 16;
  return from.dtype == CONVSTEP_F32 ? (floats)bits : widen(bits, from.dtype);
}

static __attribute__((noinline, unused)) void store_lanes(line to, int64_t first, int64_t end, floats value) {
  const words upper = narrow(value, to.dtype == CONVSTEP_F16 ? CONVSTEP_F16 : CONVSTEP_BF16);
  for (int lane = 0; lane < cs_min(LANES, end - first); lane++)
    if (to.dtype == CONVSTEP_F32)
      ((float *)to.data)[(first + lane) * to.stride] = value[lane];
    else
      ((uint16_t *)to.data)[(first + lane) * to.stride] = (uint16_t)(upper[lane] >> 16);
}

/* `to` needs room for whole vectors, and gets zeros up to the end of the last. */
FORCE_INLINE void widen_line(float *to, line from, int count) {
  const int whole = in_whole_vectors(from, count);
  for (int i = 0; i < whole; i += LANES)
    store(to + i, (words)load_vector(from, i));
  for (int i = whole; i < count; i += LANES)
    store(to + i, (words)load_lanes(from, i, count));
}

FORCE_INLINE float add_lanes(floats value) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++)
    sum += value[lane];
  return sum;
}

#endif
