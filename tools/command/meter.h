/* Timing on a backend, and its hardware's limits. */
#ifndef METER_H
#define METER_H

#include "convstep.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { TIMED_CALLS = 9 };

typedef struct meter {
  /* The median seconds of a call, after one to warm up. */
  double (*time)(void (*call)(const void *), const void *argument);
  /* FLOP/s of the kernel's multiply instruction, with nothing to load or store. */
  double (*peak_flops)(const char *kernel, int threads);
  /* Bytes read and written per second by a plain copy of `bytes`. */
  double (*copy_rate)(size_t bytes, int threads);
} meter;

const meter *meter_for(convstep_backend backend);

extern const meter cuda_meter;

double median(double *values, int count);

/* Each queues one launch on every SM, and returns its FLOP. */
double launch_wgmma_loop(int processors);
double launch_mma_loop(int processors);

#ifdef __cplusplus
}
#endif
#endif
