/* norm_silu on a few pixels of a row, whose channels are brought side by side a part at a time. */
#include <math.h>

#include "element.h"
#include "vector.h"

enum { PART = 512 };

/* Channels past the end are zeros. Returns how many there are, with those. */
static int gather_part(const cs_norm *p, cs_coord first, int pixels, int64_t channel, uint16_t part[][PART]) {
  const int count = (int)cs_min(PART, p->channels - channel), padded = (int)cs_round_up(count, LANES);
  NAMED(cs_copy)((cs_matrix){part[0], PART, 1}, cs_row_at(&p->x, first, channel), pixels, count);
  for (int i = 0; i < pixels && padded > count; i++)
    memset(part[i] + count, 0, (size_t)(padded - count) * sizeof(uint16_t));
  return padded;
}

void NAMED(cs_norm_silu)(const cs_norm *p, cs_coord first, int pixels) {
  _Alignas(64) uint16_t part[CS_NORM_SPAN][PART];
  floats squares[CS_NORM_SPAN] = {0};
  float scales[CS_NORM_SPAN];
  int padded = 0;
  for (int64_t channel = 0; channel < p->channels; channel += PART) {
    padded = gather_part(p, first, pixels, channel, part);
    for (int i = 0; i < pixels; i++)
      for (int c = 0; c < padded; c += LANES) {
        const floats x = widen(load_halves(part[i] + c), p->dtype);
        squares[i] = multiply_add(x, x, squares[i]);
      }
  }
  for (int i = 0; i < pixels; i++) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++)
      sum += squares[i][lane];
    scales[i] = sqrtf((float)p->channels) / (sum < 1e-24F ? 1e-12F : sqrtf(sum));
  }

  for (int64_t channel = 0; channel < p->channels; channel += PART) {
    const int count = (int)cs_min(PART, p->channels - channel);
    if (p->channels > PART)
      padded = gather_part(p, first, pixels, channel, part);
    for (int c = 0; c < padded; c += LANES) {
      floats gains = {0};
      for (int lane = 0; lane < cs_min(LANES, count - c); lane++)
        gains[lane] = cs_load(p->gamma, p->gamma_dtype, (channel + c + lane) * p->gamma_stride);
      for (int i = 0; i < pixels; i++) {
        const floats normed = widen(load_halves(part[i] + c), p->dtype) * scales[i] * gains;
        store_halves(part[i] + c, narrow(p->silu ? silu(normed) : normed, p->dtype));
      }
    }
    NAMED(cs_copy)(cs_row_at(&p->y, first, channel), (cs_matrix){part[0], PART, 1}, pixels, count);
  }
}
