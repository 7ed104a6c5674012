/* Memory that a thread will need soon. A microkernel asks for a few cache lines of it at each step, so that
 * they arrive while it multiplies. The hardware's own prefetchers find little in a tile's short runs. */
#ifndef CS_PREFETCH_H
#define CS_PREFETCH_H

#include "common.h"

enum { CS_CACHE_LINE = 64, CS_MAX_REGIONS = 8 };

/* Planes of contiguous runs; lengths and steps are in bytes. */
typedef struct cs_region {
  const char *first;
  int64_t length, runs, run_step, planes, plane_step;
} cs_region;

typedef struct cs_prefetcher {
  cs_region regions[CS_MAX_REGIONS];
  int count, lines_per_step;
  int region; /* from here on, its place */
  int64_t plane, run, byte;
} cs_prefetcher;

static inline void cs_prefetch_step(cs_prefetcher *p) {
  for (int64_t lines = p->lines_per_step; lines > 0 && p->region < p->count;) {
    const cs_region *r = &p->regions[p->region];
    const char *run = r->first + p->plane * r->plane_step + p->run * r->run_step;
    const int64_t lead = (int64_t)((uintptr_t)run % CS_CACHE_LINE);
    int64_t byte = p->byte;
    for (; lines > 0 && byte < lead + r->length; lines--, byte += CS_CACHE_LINE)
      __builtin_prefetch(run + cs_min(byte, r->length - 1), 0, 2);
    p->byte = byte < lead + r->length ? byte : 0;
    if (p->byte > 0 || ++p->run < r->runs)
      continue;
    p->run = 0;
    if (++p->plane < r->planes)
      continue;
    p->plane = 0;
    p->region++;
  }
}

#endif
