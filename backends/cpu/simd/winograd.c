/* The data transforms of Winograd's F(2,3), along both axes of a frame:
 *   four inputs d become the points   d0 - d2,  d1 + d2,  d2 - d1,  d1 - d3
 *   four products m become the sums   m0 + m1 + m2,  m1 - m2 - m3
 * So an output never meets an input outside its own window, which keeps a NaN where it belongs. */
#include "vector.h"

FORCE_INLINE void to_points(floats *d, int64_t step) {
  const floats d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
  d[0] = d0 - d2;
  d[step] = d1 + d2;
  d[2 * step] = d2 - d1;
  d[3 * step] = d1 - d3;
}

typedef enum { WHOLE_WORDS, LOW_HALVES, HIGH_HALVES } part;

FORCE_INLINE void transform_cell(floats points[16], const uint32_t *inputs, int64_t row_step, part which) {
  UNROLL
  for (int64_t i = 0; i < 16; i++) {
    const words value = load(inputs + i / 4 * row_step + i % 4 * CS_BLOCK_WORDS);
    points[i] = which == WHOLE_WORDS ? (floats)value
                                     : widen(which == LOW_HALVES ? value << 16 : value, CONVSTEP_BF16);
  }
  UNROLL
  for (int64_t row = 0; row < 4; row++)
    to_points(points + 4 * row, 1);
  UNROLL
  for (int column = 0; column < 4; column++)
    to_points(points + column, 4);
}

void NAMED(cs_to_cells)(uint32_t *cells, int64_t point_step, const uint32_t *inputs, int64_t row_step,
                        int count, int word_channels) {
  for (int64_t cell = 0; cell < count; cell++)
    for (int word = 0; word < CS_BLOCK_WORDS; word += LANES) {
      const uint32_t *from = inputs + 2 * cell * CS_BLOCK_WORDS + word;
      uint32_t *to = cells + cell * CS_BLOCK_WORDS + word;
      floats low[16], high[16];
      if (word_channels == 1) {
        transform_cell(low, from, row_step, WHOLE_WORDS);
        UNROLL
        for (int point = 0; point < 16; point++)
          store(to + point * point_step, (words)low[point]);
        continue;
      }
      transform_cell(low, from, row_step, LOW_HALVES);
      transform_cell(high, from, row_step, HIGH_HALVES);
      UNROLL
      for (int point = 0; point < 16; point++)
        store(to + point * point_step, join(round_to_bf16(low[point]), round_to_bf16(high[point])));
    }
}

FORCE_INLINE floats to_sum(const floats *m, int64_t step, int64_t second) {
  return second ? m[step] - m[2 * step] - m[3 * step] : m[0] + m[step] + m[2 * step];
}

void NAMED(cs_from_cells)(float *sums, int64_t row_step, const float *products, int64_t point_step, int count,
                          int channels) {
  for (int64_t cell = 0; cell < count; cell++)
    for (int n = 0; n < channels; n += LANES) {
      floats points[16], across[8];
      UNROLL
      for (int point = 0; point < 16; point++)
        points[point] = load_floats(products + point * point_step + cell * channels + n);
      UNROLL
      for (int64_t i = 0; i < 8; i++)
        across[i] = to_sum(points + i / 2 * 4, 1, i % 2);
      UNROLL
      for (int64_t i = 0; i < 4; i++) {
        store(sums + i / 2 * row_step + (2 * cell + i % 2) * channels + n,
              (words)to_sum(across + i % 2, 2, i / 2));
      }
    }
}
