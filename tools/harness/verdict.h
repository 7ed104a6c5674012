/* Holding a trial's results against the reference, or against another kernel's. */
#ifndef VERDICT_H
#define VERDICT_H

#include "trial.h"

/* A box of the output, by its dimensions. */
typedef struct window {
  int64_t first[CONVSTEP_MAX_RANK], count[CONVSTEP_MAX_RANK];
} window;

enum { MAX_WINDOWS = 48 };

/* The values of y and the bits of the carry, within some windows. */
typedef struct sample {
  int window_count;
  window windows[MAX_WINDOWS];
  bool whole;
  convstep_dtype dtype; /* of the trial's y */
  int64_t value_count, carry_count;
  float *values;
  uint32_t *carry;
} sample;

/* What the unrounded reference gives for a trial that has not run yet: all of it if that is quick, and
 * else a seeded choice of windows, with every corner among them. */
sample expect(const trial *t);

/* What the trial holds now, in the same windows. */
sample observe(const trial *t, const sample *expected);

void sample_free(sample *s);

typedef struct verdict {
  double error; /* |got - want| / |want|; NaN if one of them has a NaN where the other has none */
  double worst; /* the largest difference, in units of one last place of y's type plus 1e-3 */
  bool carry_exact;
} verdict;

verdict compare(const sample *got, const sample *want);

/* What a kernel is held to. Rounding to bf16 alone costs 1.7e-3, and more on a handful of values. */
bool is_acceptable(verdict v, const trial *t, const sample *want);

#endif
