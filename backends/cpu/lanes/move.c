/* Changes of layout and of type. */
#include "vector.h"

enum { SIDE = 8 };
typedef uint16_t line __attribute__((vector_size(2 * SIDE)));

/* Three rounds of interleaving line i with line i + 4 transpose eight lines. */
FORCE_INLINE void transpose_square(uint16_t *to, int64_t to_step, const uint16_t *from, int64_t from_step) {
  line lines[SIDE], mixed[SIDE];
  UNROLL
  for (int i = 0; i < SIDE; i++)
    memcpy(&lines[i], from + i * from_step, sizeof(line));
  UNROLL
  for (int round = 0; round < 3; round++) {
    UNROLL
    for (int64_t i = 0; i < SIDE / 2; i++) {
      mixed[2 * i] = SHUFFLE(line, lines[i], lines[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = SHUFFLE(line, lines[i], lines[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
    UNROLL
    for (int i = 0; i < SIDE; i++)
      lines[i] = mixed[i];
  }
  UNROLL
  for (int i = 0; i < SIDE; i++)
    memcpy(to + i * to_step, &lines[i], sizeof(line));
}

/* The last square of each side overlaps the one before it, so there are no remainders. */
static void transpose(cs_matrix to, cs_matrix from, int pixels, int channels) {
  const int64_t to_step = to.channel == 1 ? to.pixel : to.channel,
                from_step = to.channel == 1 ? from.channel : from.pixel;
  for (int c = 0; c < channels; c += SIDE)
    for (int p = 0; p < pixels; p += SIDE) {
      const int64_t channel = cs_min(c, channels - SIDE), pixel = cs_min(p, pixels - SIDE);
      transpose_square(to.data + pixel * to.pixel + channel * to.channel, to_step,
                       from.data + pixel * from.pixel + channel * from.channel, from_step);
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
  const bool crossed = (to.channel == 1 && from.pixel == 1) || (to.pixel == 1 && from.channel == 1);
  if (to.channel == 1 && from.channel == 1)
    copy_runs(to.data, to.pixel, from.data, from.pixel, pixels, channels);
  else if (to.pixel == 1 && from.pixel == 1)
    copy_runs(to.data, to.channel, from.data, from.channel, channels, pixels);
  else if (crossed && pixels >= SIDE && channels >= SIDE)
    transpose(to, from, pixels, channels);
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

const cs_lanes NAMED(cs_lanes) = {&NAMED(cs_fma),   NAMED(cs_copy),     NAMED(cs_widen),
                                  NAMED(cs_narrow), NAMED(cs_to_cells), NAMED(cs_from_cells),
                                  NAMED(cs_conv1d), NAMED(cs_norm_silu)};
