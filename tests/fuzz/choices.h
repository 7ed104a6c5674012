/* A fuzzer's input, read as a series of choices. Past its end each is zero, which is the valid choice. */
#ifndef CHOICES_H
#define CHOICES_H

#include "common.h"

typedef struct choices {
  const uint8_t *next, *end;
} choices;

/* From 0 to count - 1, for a count of at most 256. */
static inline int pick(choices *c, int count) { return c->next < c->end ? *c->next++ % count : 0; }

static inline bool rarely(choices *c) { return pick(c, 16) == 15; }

/* Beside a power of two, of either sign: that is where limits and overflows lie. */
static inline int64_t wild(choices *c) {
  const uint64_t power = UINT64_C(1) << pick(c, 64), near = power + (uint64_t)pick(c, 5) - 2;
  return (int64_t)(pick(c, 4) == 3 ? -near : near);
}

/* From `low` to `high`, or rarely wild. */
static inline int64_t number(choices *c, int low, int high) {
  return rarely(c) ? wild(c) : low + pick(c, high - low + 1);
}

#endif
