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
  words lines[SIDE] = {0};
  UNROLL
  for (int64_t i = 0; i < SIDE; i++)
    if (from_planes && squares == SQUARES)
      lines[i] = load(from.data + i * from.channel);
    else
      lines[i] =
          load_pieces(from.data + i * (from_planes ? from.channel : from.pixel), SIDE * from.pixel, squares);
  transpose_squares(lines);
  UNROLL
  for (int64_t i = 0; i < SIDE; i++)
    if (!from_planes && squares == SQUARES)
      store(to.data + i * to.channel, lines[i]);
    else
      store_pieces(to.data + i * (from_planes ? to.pixel : to.channel), SIDE * to.pixel, squares, lines[i]);
}

FORCE_INLINE cs_matrix corner(cs_matrix m, int64_t pixel, int64_t channel) {
  return (cs_matrix){m.data + pixel * m.pixel + channel * m.channel, m.pixel, m.channel};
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

static void copy_runs(uint16_t *to, int64_t to_step, const uint16_t *from, int64_t from_step, int runs,
                      int length) {
  for (int i = 0; i < runs; i++, to += to_step, from += from_step) {
    if (length == 16) /* a block or a panel, which a call would take longer to start than to copy */
      memcpy(to, from, 16 * sizeof *to);
    else if (length == 32)
      memcpy(to, from, 32 * sizeof *to);
    else
      memcpy(to, from, (size_t)length * sizeof *to);
  }
}

void NAMED(cs_copy)(cs_matrix to, cs_matrix from, int pixels, int channels) {
  const bool holds_squares = pixels >= SIDE && channels >= SIDE;
  if (to.channel == 1 && from.channel == 1)
    copy_runs(to.data, to.pixel, from.data, from.pixel, pixels, channels);
  else if (to.pixel == 1 && from.pixel == 1)
    copy_runs(to.data, to.channel, from.data, from.channel, channels, pixels);
  else if (holds_squares && to.channel == 1 && from.pixel == 1)
    transpose(to, from, pixels, channels, true);
  else if (holds_squares && to.pixel == 1 && from.channel == 1)
    transpose(to, from, pixels, channels, false);
  else
    for (int c = 0; c < channels; c++)
      for (int p = 0; p < pixels; p++)
        to.data[p * to.pixel + c * to.channel] = from.data[p * from.pixel + c * from.channel];
}

void NAMED(cs_widen)(float *to, const uint16_t *from, convstep_dtype dtype, int count) {
  for (int i = 0; i < count; i += LANES)
    store(to + i, (words)widen(load_halves(from + i), dtype));
}

void NAMED(cs_narrow)(uint16_t *to, const float *from, const uint16_t *addend, convstep_dtype dtype,
                      int count) {
  for (int i = 0; i < count; i += LANES) {
    const floats sum =
        addend ? load_floats(from + i) + widen(load_halves(addend + i), dtype) : load_floats(from + i);
    store_halves(to + i, narrow(sum, dtype));
  }
}

const cs_simd NAMED(cs_simd) = {&NAMED(cs_fma),           NAMED(cs_copy),
                                NAMED(cs_widen),          NAMED(cs_narrow),
                                NAMED(cs_to_cells),       NAMED(cs_from_cells),
                                NAMED(cs_conv1d),         NAMED(cs_norm_silu),
                                NAMED(cs_measure_groups), NAMED(cs_normalize_groups)};
