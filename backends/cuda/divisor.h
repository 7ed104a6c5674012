/* Division by a number that the host knows, as a multiply and a shift. For dividends from 0 to 2^31 - 1. */
#ifndef CS_CUDA_DIVISOR_H
#define CS_CUDA_DIVISOR_H

#include "common.h"

typedef struct cs_divisor {
  int value;
  uint32_t multiplier, shift;
} cs_divisor;

static inline cs_divisor cs_make_divisor(int64_t value) {
  const uint32_t shift = value > 1 ? 64 - (uint32_t)__builtin_clzll((uint64_t)value - 1) : 0;
  const cs_divisor divisor = {(int)value, (uint32_t)((((INT64_C(1) << shift) - value) << 32) / value + 1),
                              shift};
  return divisor;
}

CS_INLINE int cs_quotient(int number, cs_divisor divisor) {
#ifdef __CUDA_ARCH__
  const uint32_t high = __umulhi(number, divisor.multiplier);
#else
  const uint32_t high = (uint32_t)((uint64_t)number * divisor.multiplier >> 32);
#endif
  return (int)(((uint32_t)number + high) >> divisor.shift);
}

/* Leaves the quotient in `number`, and returns the remainder. */
CS_INLINE int cs_split_off(int *number, cs_divisor divisor) {
  const int whole = *number;
  *number = cs_quotient(whole, divisor);
  return whole - *number * divisor.value;
}

#endif
