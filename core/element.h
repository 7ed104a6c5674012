/* The element types on the host, one value at a time. */
#ifndef CS_ELEMENT_H
#define CS_ELEMENT_H

#include <string.h>

#include "norm_problem.h"

static inline float cs_float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline uint32_t cs_float_bits(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float cs_widen_bf16(uint16_t half) { return cs_float_from_bits((uint32_t)half << 16); }

static inline uint16_t cs_round_bf16(float value) {
  const uint32_t bits = cs_float_bits(value);
  if ((bits & 0x7fffffff) > 0x7f800000)
    return (uint16_t)(bits >> 16 | 0x40);
  return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float cs_widen_f16(uint16_t half) {
  const uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7fff;
  if (magnitude < 0x400)
    return cs_float_from_bits(sign | cs_float_bits((float)magnitude * 0x1p-24F));
  const uint32_t exponent_gap = magnitude < 0x7c00 ? 127 - 15 : 255 - 31;
  return cs_float_from_bits(sign | ((magnitude << 13) + (exponent_gap << 23)));
}

static inline uint16_t cs_round_f16(float value) {
  const uint32_t sign = cs_float_bits(value) >> 16 & 0x8000, magnitude = cs_float_bits(value) & 0x7fffffff;
  uint32_t half;
  if (magnitude >= cs_float_bits(65536.0F))
    half = magnitude > 0x7f800000 ? 0x7e00 : 0x7c00;
  else if (magnitude < cs_float_bits(0x1p-14F)) /* at 0.5, a float's last place is fp16's smallest step */
    half = cs_float_bits(cs_float_from_bits(magnitude) + 0.5F) - cs_float_bits(0.5F);
  else
    half = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  return (uint16_t)(sign | half);
}

static inline float cs_load(const void *data, convstep_dtype dtype, int64_t index) {
  if (dtype == CONVSTEP_F32)
    return ((const float *)data)[index];
  const uint16_t half = ((const uint16_t *)data)[index];
  return dtype == CONVSTEP_BF16 ? cs_widen_bf16(half) : cs_widen_f16(half);
}

static inline void cs_store(void *data, convstep_dtype dtype, int64_t index, float value) {
  if (dtype == CONVSTEP_F32)
    ((float *)data)[index] = value;
  else
    ((uint16_t *)data)[index] = dtype == CONVSTEP_BF16 ? cs_round_bf16(value) : cs_round_f16(value);
}

static inline float cs_load_parameter(const cs_parameter *from, float absent, int64_t batch,
                                      int64_t channel) {
  return from->data ? cs_load(from->data, from->dtype, batch * from->batch + channel * from->channel)
                    : absent;
}

static inline float cs_gamma_of(const cs_norm *p, int64_t batch, int64_t channel) {
  return cs_load_parameter(&p->gamma, CS_NO_GAMMA, batch, channel);
}

static inline float cs_beta_of(const cs_norm *p, int64_t batch, int64_t channel) {
  return cs_load_parameter(&p->beta, CS_NO_BETA, batch, channel);
}

/* Between equal types this copies bits, so that denormals and NaN payloads survive. */
static inline void cs_move(void *to, convstep_dtype to_dtype, int64_t to_index, const void *from,
                           convstep_dtype from_dtype, int64_t from_index) {
  if (to_dtype != from_dtype)
    cs_store(to, to_dtype, to_index, cs_load(from, from_dtype, from_index));
  else if (to_dtype == CONVSTEP_F32)
    memmove((float *)to + to_index, (const float *)from + from_index, sizeof(float));
  else
    ((uint16_t *)to)[to_index] = ((const uint16_t *)from)[from_index];
}

#endif
