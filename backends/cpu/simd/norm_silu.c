/* norm_silu on a few pixels of a row, whose channels are brought side by side a part at a time. */
#include <math.h>

#include "line.h"

enum { PART = 512 };

typedef union {
  _Alignas(64) uint16_t halves[CS_NORM_SPAN][PART];
  float singles[CS_NORM_SPAN][PART];
} part;

FORCE_INLINE line pixel_of(part *values, convstep_dtype dtype, int i) {
  return line_at(values, dtype, i * PART, 1);
}

/* Channels past the end are zeros, up to a whole vector. */
FORCE_INLINE void gather_part(part *values, const cs_norm *p, convstep_dtype dtype, cs_coord first,
                              int pixels, int64_t channel, int count) {
  const size_t bytes = (size_t)cs_element_bytes(dtype), padding = (size_t)(cs_round_up(count, LANES) - count);
  NAMED(cs_copy)((cs_matrix){values, PART, 1}, cs_row_at(&p->x, dtype, first, channel), dtype, pixels, count);
  for (int i = 0; i < pixels && padding; i++)
    memset(pixel_of(values, dtype, i).data + (size_t)count * bytes, 0, padding * bytes);
}

static float scale_for(const cs_norm *p, float squares) {
  const float channels = (float)p->channels;
  if (p->has_epsilon)
    return 1 / sqrtf(squares / channels + p->epsilon);
  return sqrtf(channels) / (squares < 1e-24F ? 1e-12F : sqrtf(squares));
}

FORCE_INLINE floats load_parameter(const cs_parameter *from, float absent, int64_t batch, int64_t channel,
                                   int64_t channels) {
  return from->data ? load_lanes(line_at(from->data, from->dtype, batch * from->batch, from->channel),
                                 channel, channels)
                    : splat(absent);
}

/* A pixel's results overwrite the start of its values, which are at least as wide. */
FORCE_INLINE void norm_pixels(const cs_norm *p, convstep_dtype dtype, convstep_dtype y_dtype, cs_coord first,
                              int pixels) {
  part values;
  floats squares[CS_NORM_SPAN] = {0};
  float scales[CS_NORM_SPAN];
  for (int64_t channel = 0; channel < p->channels; channel += PART) {
    const int count = (int)cs_min(PART, p->channels - channel);
    gather_part(&values, p, dtype, first, pixels, channel, count);
    for (int i = 0; i < pixels; i++)
      for (int c = 0; c < count; c += LANES) {
        const floats x = load_vector(pixel_of(&values, dtype, i), c);
        squares[i] = multiply_add(x, x, squares[i]);
      }
  }
  for (int i = 0; i < pixels; i++)
    scales[i] = scale_for(p, add_lanes(squares[i]));

  for (int64_t channel = 0; channel < p->channels; channel += PART) {
    const int count = (int)cs_min(PART, p->channels - channel);
    if (p->channels > PART)
      gather_part(&values, p, dtype, first, pixels, channel, count);
    for (int c = 0; c < count; c += LANES) {
      const floats gamma = load_parameter(&p->gamma, CS_NO_GAMMA, first.batch, channel + c, p->channels);
      const floats beta = load_parameter(&p->beta, CS_NO_BETA, first.batch, channel + c, p->channels);
      for (int i = 0; i < pixels; i++) {
        const line pixel = pixel_of(&values, dtype, i);
        const floats normed = multiply_add(load_vector(pixel, c) * scales[i], gamma, beta);
        store_vector((line){pixel.data, 1, y_dtype}, c, p->silu ? silu(normed) : normed);
      }
    }
    const cs_matrix results = {&values, PART * cs_element_bytes(dtype) / cs_element_bytes(y_dtype), 1};
    NAMED(cs_copy)(cs_row_at(&p->y, y_dtype, first, channel), results, y_dtype, pixels, count);
  }
}

void NAMED(cs_norm_silu)(const cs_norm *p, cs_coord first, int pixels) {
  if (p->dtype == CONVSTEP_BF16)
    norm_pixels(p, CONVSTEP_BF16, CONVSTEP_BF16, first, pixels);
  else if (p->dtype == CONVSTEP_F16)
    norm_pixels(p, CONVSTEP_F16, CONVSTEP_F16, first, pixels);
  else if (p->y_dtype == CONVSTEP_F16)
    norm_pixels(p, CONVSTEP_F32, CONVSTEP_F16, first, pixels);
  else
    norm_pixels(p, CONVSTEP_F32, CONVSTEP_F32, first, pixels);
}
