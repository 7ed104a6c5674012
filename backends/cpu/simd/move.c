/* Changes of layout and of type. */
#include "vector.h"

/* Eight vectors are SQUARES squares side by side, one in each piece. */
enum { SIDE = 8, SQUARES = LANES / 4, LONG_SIDE = SIDE * SQUARES };

/* Transposes each square. Three rounds of interleaving line i with line i + 4 do that. */
FORCE_INLINE void transpose_squares(words lines[SIDE]) {
  UNROLL
  for (int round = 0; round < 3; round++) {
    words mixed[SIDE];
    UNROLL
    for (int64_t i = 0; i < SIDE / 2; i++) {
      mixed[2 * i] = interleave(lines[i], lines[i + 4], false);
      mixed[2 * i + 1] = interleave(lines[i], lines[i + 4], true);
    }
    UNROLL
    for (int i = 0; i < SIDE; i++)
      lines[i] = mixed[i];
  }
}

/* Between SIDE channels of `squares` * SIDE pixels each and those pixels' pieces. Planes often lie a multiple
 * of 4096 bytes apart and evict each other, so they get the whole vectors. */
FORCE_INLINE void move_squares(cs_matrix to, cs_matrix from, int64_t squares, bool from_planes) {
  const uint16_t *source = from.data;
  uint16_t *target = to.data;
  words lines[SIDE] = {0};
  UNROLL
  for (int64_t i = 0; i < SIDE; i++)
    if (from_planes && squares == SQUARES)
      lines[i] = load(source + i * from.channel);
    else
      lines[i] =
          load_pieces(source + i * (from_planes ? from.channel : from.pixel), SIDE * from.pixel, squares);
  transpose_squares(lines);
  UNROLL
  for (int64_t i = 0; i < SIDE; i++)
    if (!from_planes && squares == SQUARES)
      store(target + i * to.channel, lines[i]);
    else
      store_pieces(target + i * (from_planes ? to.pixel : to.channel), SIDE * to.pixel, squares, lines[i]);
}

FORCE_INLINE cs_matrix corner(cs_matrix m, int64_t pixel, int64_t channel) {
  return (cs_matrix){(uint16_t *)m.data + pixel * m.pixel + channel * m.channel, m.pixel, m.channel};
}

/* The last square of each side overlaps the one before it, so there are no remainders. */
FORCE_INLINE void transpose(cs_matrix to, cs_matrix from, int pixels, int channels, bool from_planes) {
  const int width = pixels >= LONG_SIDE ? LONG_SIDE : SIDE;
  for (int c = 0; c < channels; c += SIDE)
    for (int p = 0; p < pixels; p += width) {
      const int64_t channel = cs_min(c, channels - SIDE), pixel = cs_min(p, pixels - width);
      if (width == LONG_SIDE)
        move_squares(corner(to, pixel, channel), corner(from, pixel, channel), SQUARES, from_planes);
      else
        move_squares(corner(to, pixel, channel), corner(from, pixel, channel), 1, from_planes);
    }
}

/* Steps and the length are in elements of `bytes` each. */
FORCE_INLINE void copy_runs(char *to, int64_t to_step, const char *from, int64_t from_step, int runs,
                            int length, int64_t bytes) {
  for (int i = 0; i < runs; i++, to += to_step * bytes, from += from_step * bytes) {
    if (length == 16) /* a block or a panel, which a call would take longer to start than to copy */
      memcpy(to, from, (size_t)(16 * bytes));
    else if (length == 32)
      memcpy(to, from, (size_t)(32 * bytes));
    else
      memcpy(to, from, (size_t)(length * bytes));
  }
}

/* fp32 is transposed one element at a time: its multiplies are slow enough to hide that. */
FORCE_INLINE void copy(cs_matrix to, cs_matrix from, int pixels, int channels, int64_t bytes) {
  const bool holds_squares = bytes == 2 && pixels >= SIDE && channels >= SIDE;
  if (to.channel == 1 && from.channel == 1)
    copy_runs(to.data, to.pixel, from.data, from.pixel, pixels, channels, bytes);
  else if (to.pixel == 1 && from.pixel == 1)
    copy_runs(to.data, to.channel, from.data, from.channel, channels, pixels, bytes);
  else if (holds_squares && to.channel == 1 && from.pixel == 1)
    transpose(to, from, pixels, channels, true);
  else if (holds_squares && to.pixel == 1 && from.channel == 1)
    transpose(to, from, pixels, channels, false);
  else
    for (int c = 0; c < channels; c++)
      copy_runs((char *)to.data + c * to.channel * bytes, to.pixel,
                (const char *)from.data + c * from.channel * bytes, from.pixel, pixels, 1, bytes);
}

void NAMED(cs_copy)(cs_matrix to, cs_matrix from, convstep_dtype dtype, int pixels, int channels) {
  if (dtype == CONVSTEP_F32)
    copy(to, from, pixels, channels, sizeof(float));
  else
    copy(to, from, pixels, channels, sizeof(uint16_t));
}

FORCE_INLINE floats load_widened(const void *from, convstep_dtype dtype, int index) {
  return dtype == CONVSTEP_F32 ? load_floats((const float *)from + index)
                               : widen(load_halves((const uint16_t *)from + index), dtype);
}

void NAMED(cs_widen)(float *to, const void *from, convstep_dtype dtype, int count) {
  for (int i = 0; i < count; i += LANES)
    store(to + i, (words)load_widened(from, dtype, i));
}

void NAMED(cs_narrow)(void *to, const float *from, const void *addend, convstep_dtype dtype, int count) {
  for (int i = 0; i < count; i += LANES) {
    const floats sum =
        addend ? load_floats(from + i) + load_widened(addend, dtype, i) : load_floats(from + i);
    if (dtype == CONVSTEP_F32)
      store((float *)to + i, (words)sum);
    else
      store_halves((uint16_t *)to + i, narrow(sum, dtype));
  }
}

const cs_simd NAMED(cs_simd) = {
    &NAMED(cs_fma),      NAMED(cs_copy),           NAMED(cs_widen),           NAMED(cs_narrow),
    NAMED(cs_to_cells),  NAMED(cs_from_cells),     NAMED(cs_conv1d),          NAMED(cs_conv1d_prompt),
    NAMED(cs_norm_silu), NAMED(cs_measure_groups), NAMED(cs_normalize_groups)};
