/* Winograd's F(side, 3) along both axes of a frame, for a side of 2, 4 or 6.
 *
 * Along one axis, the side + 2 modes belong to the points 0, +a, -a, +b, -b, ... and infinity:
 *   a filter's mode    is its value at the point, as a polynomial;
 *   the inputs' mode   is their dot product with the polynomial that vanishes at all other points;
 *   output j           is the sum of the modes' products, each times point^j over that polynomial's value.
 * A point and its negative share their even and odd parts. The compiler folds all coefficients. */
#include "line.h"

enum { MAX_SIDE = CS_MAX_CELL_SIDE, MAX_SPAN = MAX_SIDE + CS_HALO, MAX_PAIRS = MAX_SIDE / 2 };

/* Each is exact in binary, and near the choice with the least error. */
FORCE_INLINE float point(int side, int pair) {
  static const float points[MAX_PAIRS][MAX_PAIRS] = {{1}, {0.625F, 1.5F}, {0.5F, 1, 2}};
  return points[side / 2 - 1][pair];
}

FORCE_INLINE floats add_multiple(floats sum, float factor, floats value) {
  return factor == 1 ? sum + value : factor == -1 ? sum - value : multiply_add(splat(factor), value, sum);
}

/* The dot product of every other input with the polynomial in x^2 that vanishes at all pairs of points but
 * `spared`, which may be none. */
FORCE_INLINE floats vanishing(const floats *inputs, int side, int spared) {
  float coefficients[MAX_PAIRS + 1] = {1}; /* from the highest power down */
  int64_t degree = 0;
  UNROLL
  for (int pair = 0; pair < side / 2; pair++) {
    degree += pair != spared;
    UNROLL
    for (int i = MAX_PAIRS; i > 0; i--)
      coefficients[i] -= pair == spared ? 0 : point(side, pair) * point(side, pair) * coefficients[i - 1];
  }
  floats sum = inputs[2 * degree];
  UNROLL
  for (int64_t i = 1; i <= degree; i++)
    sum = add_multiple(sum, coefficients[i], inputs[2 * (degree - i)]);
  return sum;
}

FORCE_INLINE void transform_inputs(floats *modes, const floats *inputs, int side) {
  modes[0] = vanishing(inputs, side, -1);
  UNROLL
  for (int pair = 0; pair < side / 2; pair++) {
    const floats odd = vanishing(inputs + 1, side, pair), even = vanishing(inputs + 2, side, pair);
    modes[2 * pair + 1] = add_multiple(even, point(side, pair), odd);
    modes[2 * pair + 2] = add_multiple(even, -point(side, pair), odd);
  }
  modes[side + 1] = vanishing(inputs + 1, side, -1);
}

FORCE_INLINE void transform_taps(floats *modes, floats first, floats middle, floats last, int side) {
  modes[0] = first;
  UNROLL
  for (int pair = 0; pair < side / 2; pair++) {
    const floats even = add_multiple(first, point(side, pair) * point(side, pair), last);
    modes[2 * pair + 1] = add_multiple(even, point(side, pair), middle);
    modes[2 * pair + 2] = add_multiple(even, -point(side, pair), middle);
  }
  modes[side + 1] = last;
}

/* What the polynomial that vanishes at all other points is at `x`, which is 0 or a point. */
FORCE_INLINE double value_at(double x, int side) {
  double value = x == 0 ? 1 : 2 * x * x;
  UNROLL
  for (int pair = 0; pair < side / 2; pair++)
    value *= x == point(side, pair) ? 1 : x * x - (double)point(side, pair) * point(side, pair);
  return value;
}

/* Adds to `outputs`. */
FORCE_INLINE void transform_back(floats *outputs, const floats *modes, int side) {
  outputs[0] = add_multiple(outputs[0], (float)(1 / value_at(0, side)), modes[0]);
  outputs[side - 1] += modes[side + 1];
  UNROLL
  for (int pair = 0; pair < side / 2; pair++) {
    const floats plus = modes[2 * pair + 1], minus = modes[2 * pair + 2];
    double factor = 1 / value_at(point(side, pair), side);
    UNROLL
    for (int j = 0; j < side; j++, factor *= point(side, pair))
      outputs[j] = add_multiple(outputs[j], (float)factor, j % 2 ? plus - minus : plus + minus);
  }
}

/* A word of two bf16 channels is transformed as two floats, and rounded again. */
FORCE_INLINE floats half_of(words pair, int64_t half) { return widen_half(pair, half, CONVSTEP_BF16); }
FORCE_INLINE words pair_of(floats low, floats high) { return join(round_to_bf16(low), round_to_bf16(high)); }

/* ---- Inputs ---- */

/* Down the columns first, since neighbouring cells share two of those. */
FORCE_INLINE void strip_to_modes(cs_modes to, const void *strip, convstep_dtype dtype, int cells, int side,
                                 int64_t word_channels) {
  enum { LINE = CS_STRIP_LINE };
  const int span = side + CS_HALO;
  for (int64_t word = 0; word < CS_BLOCK_WORDS; word += LANES) {
    floats rows[MAX_SPAN][LINE], inputs[MAX_SPAN], modes[2][MAX_SPAN];
    for (int64_t column = 0; column < cells * side + CS_HALO; column++) {
      UNROLL
      for (int64_t half = 0; half < word_channels; half++) {
        UNROLL
        for (int64_t row = 0; row < span; row++) {
          const int64_t at = (row * LINE + column) * CS_BLOCK_WORDS + word;
          inputs[row] = word_channels == 2 ? half_of(load((const uint32_t *)strip + at), half)
                                           : load_vector(line_at(strip, dtype, 0, 1), at);
        }
        transform_inputs(modes[0], inputs, side);
        UNROLL
        for (int64_t row = 0; row < span; row++)
          rows[half * span + row][column] = modes[0][row];
      }
    }
    for (int64_t row = 0; row < span; row++)
      for (int64_t cell = 0; cell < cells; cell++) {
        UNROLL
        for (int64_t half = 0; half < word_channels; half++)
          transform_inputs(modes[half], &rows[half * span + row][cell * side], side);
        UNROLL
        for (int column = 0; column < span; column++) {
          uint32_t *place = to.data + (row * span + column) * to.step + cell * CS_BLOCK_WORDS + word;
          if (row + 1 < span) /* stores fetch their lines one at a time, whereas prefetches overlap */
            __builtin_prefetch(place + span * to.step);
          store(place,
                word_channels == 2 ? pair_of(modes[0][column], modes[1][column]) : (words)modes[0][column]);
        }
      }
  }
}

FORCE_INLINE void any_strip_to_modes(cs_modes to, const void *strip, convstep_dtype dtype, int cells,
                                     int side) {
  if (dtype == CONVSTEP_BF16)
    strip_to_modes(to, strip, CONVSTEP_BF16, cells, side, 1);
  else if (dtype == CONVSTEP_F16)
    strip_to_modes(to, strip, CONVSTEP_F16, cells, side, 1);
  else
    strip_to_modes(to, strip, CONVSTEP_F32, cells, side, 1);
}

void NAMED(cs_inputs_to_modes)(cs_modes to, const void *strip, convstep_dtype dtype, int cells) {
  if (LANES == 16 && to.word_channels == 2)
    strip_to_modes(to, strip, CONVSTEP_BF16, cells, 2, 2);
  else if (to.side == 2)
    any_strip_to_modes(to, strip, dtype, cells, 2);
  else if (to.side == 4)
    any_strip_to_modes(to, strip, dtype, cells, 4);
  else
    any_strip_to_modes(to, strip, dtype, cells, 6);
}

/* ---- Filters ---- */

enum { SQUARES = LANES == 16 ? 2 : 1, TAP_WORDS = SQUARES * CS_SQUARE_WORDS, ROW_WORDS = 16 };

/* Down the filter's columns, of whole words or of one half. */
FORCE_INLINE void transform_filter_columns(floats columns[CS_FILTER_SIDE][MAX_SPAN], const uint32_t *taps,
                                           bool is_half, int64_t half, int side) {
  UNROLL
  for (int64_t column = 0; column < CS_FILTER_SIDE; column++) {
    floats tap[CS_FILTER_SIDE];
    UNROLL
    for (int64_t row = 0; row < CS_FILTER_SIDE; row++) {
      const words bits = load(taps + (row * CS_FILTER_SIDE + column) * TAP_WORDS);
      tap[row] = is_half ? half_of(bits, half) : (floats)bits;
    }
    transform_taps(columns[column], tap[0], tap[1], tap[2], side);
  }
}

/* One vector of filters, in a word of `channels` channels, which are halves of the taps' words or not. */
FORCE_INLINE void filter_to_modes(uint32_t *to, int64_t step, const uint32_t *taps, bool are_halves,
                                  int first_half, int channels, int side) {
  floats columns[2][CS_FILTER_SIDE][MAX_SPAN], modes[2][MAX_SPAN];
  UNROLL
  for (int i = 0; i < channels; i++)
    transform_filter_columns(columns[i], taps, are_halves, first_half + i, side);
  UNROLL
  for (int row = 0; row < side + CS_HALO; row++) {
    UNROLL
    for (int i = 0; i < channels; i++)
      transform_taps(modes[i], columns[i][0][row], columns[i][1][row], columns[i][2][row], side);
    UNROLL
    for (int column = 0; column < side + CS_HALO; column++, to += step) {
      store(to, channels == 2 ? pair_of(modes[0][column], modes[1][column]) : (words)modes[0][column]);
      __builtin_prefetch(to + CS_BLOCK_WORDS); /* for a later call's store */
      KEEP_STEPPING(to);
    }
  }
}

FORCE_INLINE void filters_to_modes(cs_modes to, const uint32_t *taps, int tap_channels, int side) {
  if (LANES < 16 || tap_channels == 1) {
    for (int64_t at = 0; at < TAP_WORDS; at += LANES)
      filter_to_modes(to.data + at, to.step, taps + at, false, 0, 1, side);
    return;
  }
  for (int64_t square = 0; square < TAP_WORDS; square += CS_SQUARE_WORDS)
    for (int64_t at = 0; at < CS_SQUARE_WORDS / 2; at += ROW_WORDS) {
      UNROLL
      for (int half = 0; half < 2; half++)
        filter_to_modes(to.data + square + 2 * at + (int64_t)half * ROW_WORDS, to.step, taps + square + at,
                        true, half, 1, side);
    }
}

void NAMED(cs_filters_to_modes)(cs_modes to, const uint32_t *taps, int tap_channels) {
  if (LANES == 16 && to.word_channels == 2)
    for (int64_t at = 0; at < TAP_WORDS; at += LANES)
      filter_to_modes(to.data + at, to.step, taps + at, true, 0, 2, 2);
  else if (to.side == 2)
    filters_to_modes(to, taps, tap_channels, 2);
  else if (to.side == 4)
    filters_to_modes(to, taps, tap_channels, 4);
  else
    filters_to_modes(to, taps, tap_channels, 6);
}

/* ---- Outputs ---- */

FORCE_INLINE void modes_to_strip(float *strip, cs_modes from, const float *bias, int cells, int side) {
  enum { CHANNELS = SQUARES * ROW_WORDS };
  const int span = side + CS_HALO;
  for (int64_t at = 0; at < (int64_t)cells * CHANNELS; at += LANES) {
    const int64_t cell = at / CHANNELS, channel = at % CHANNELS;
    const uint32_t *source = from.data + at;
    floats rows[MAX_SPAN][MAX_SIDE], modes[MAX_SPAN], outputs[MAX_SIDE];
    UNROLL
    for (int row = 0; row < span; row++) {
      UNROLL
      for (int column = 0; column < span; column++, source += from.step) {
        modes[column] = (floats)load(source);
        KEEP_STEPPING(source);
      }
      UNROLL
      for (int column = 0; column < side; column++)
        rows[row][column] = splat(-0.0F); /* adding to which costs nothing */
      transform_back(rows[row], modes, side);
    }
    UNROLL
    for (int64_t column = 0; column < side; column++) {
      UNROLL
      for (int row = 0; row < span; row++)
        modes[row] = rows[row][column];
      UNROLL
      for (int row = 0; row < side; row++)
        outputs[row] = load_floats(bias + channel);
      transform_back(outputs, modes, side);
      UNROLL
      for (int64_t row = 0; row < side; row++)
        store(strip + (row * CS_STRIP_LINE + cell * side + column) * CHANNELS + channel, (words)outputs[row]);
    }
  }
}

void NAMED(cs_modes_to_outputs)(float *strip, cs_modes from, const float *bias, int cells) {
  if (from.side == 2)
    modes_to_strip(strip, from, bias, cells, 2);
  else if (from.side == 4)
    modes_to_strip(strip, from, bias, cells, 4);
  else
    modes_to_strip(strip, from, bias, cells, 6);
}
