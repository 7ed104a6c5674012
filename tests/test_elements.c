/* The 16-bit types, over all their values, against their definitions. */
#include <math.h>

#include "element.h"
#include "kernels.h"

static double value_by_definition(uint16_t bits, int fraction_bits) {
  const int exponent = (bits & 0x7fff) >> fraction_bits, bias = (1 << (14 - fraction_bits)) - 1;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  return ldexp(exponent ? fraction + (1 << fraction_bits) : fraction,
               (exponent ? exponent : 1) - bias - fraction_bits);
}

static uint16_t rounded(float value, convstep_dtype dtype) {
  uint16_t bits = 0;
  must(convstep_from_float(&bits, dtype, &value, 1));
  return bits;
}

Test(elements, widening_and_rounding_to_nearest_even) {
  for (convstep_dtype dtype = CONVSTEP_BF16; dtype <= CONVSTEP_F16; dtype++) {
    const int fraction_bits = dtype == CONVSTEP_BF16 ? 7 : 10;
    const uint16_t infinity = (uint16_t)(0x7fff >> fraction_bits << fraction_bits);
    int wrong = 0;
    for (uint16_t bits = 0; bits < infinity; bits++) {
      float value = 0;
      must(convstep_to_float(&value, &bits, dtype, 1));
      const float tie =
          (float)((value_by_definition(bits, fraction_bits) + value_by_definition(bits + 1, fraction_bits)) /
                  2);
      wrong += value != value_by_definition(bits, fraction_bits) || rounded(-value, dtype) != (bits | 0x8000);
      wrong += rounded(tie, dtype) != bits + bits % 2 || rounded(nextafterf(tie, 0), dtype) != bits ||
               rounded(nextafterf(tie, INFINITY), dtype) != bits + 1;
    }
    cr_expect_eq(wrong, 0);
    cr_expect_eq(rounded(INFINITY, dtype), infinity);
    cr_expect_gt(rounded(cs_float_from_bits(0x7fffffff), dtype) & 0x7fff, infinity);
  }
}

/* A token is rounded to the state's type, so the carry shows each kernel's conversions. */
Test(elements, kernels_convert_as_the_reference_does) {
  for (int i = 0; i < 4; i++) {
    const convstep_dtype half = i % 2 ? CONVSTEP_F16 : CONVSTEP_BF16;
    trial t = conv1d_trial(&(conv1d_case){256, 256, .x_dtype = i / 2 ? half : CONVSTEP_F32,
                                          .state_dtype = i / 2 ? CONVSTEP_F32 : half});
    const convstep_tensor *x = &t.args.conv1d.x;
    for (uint32_t at = 0; at < 1 << 16; at++) {
      const uint16_t bits = (uint16_t)at;
      const float value =
          i / 2 ? cs_load(&bits, half, 0) : cs_float_from_bits(at << 16 | ((uint32_t)mix(at) & 0xf001));
      cs_store(x->data, x->dtype, at, isnan(value) ? 0 : value);
    }
    sample want = expect(&t), got;
    EACH_KERNEL(k, CONVSTEP_CONV1D) {
      cr_assert(sample_on(k, &t, &want, &got, "conversions"));
      cr_expect(compare(&got, &want).carry_exact, "case %d on %s", i, k->name);
      sample_free(&got);
    }
    sample_free(&want);
    trial_free(&t);
  }
}
