#include <cuda_runtime_api.h>
#include <string.h>
#include <time.h>

#include "meter.h"
#include "trial.h"

static void check(cudaError_t error) {
  if (error != cudaSuccess)
    fail("CUDA failed while timing: %s", cudaGetErrorString(error));
}

/* The card is limited by its power, so it rests before each series. L2 is flushed before each call. */
static double time_calls(void (*call)(const void *), const void *argument) {
  enum { FLUSH_BYTES = 256 << 20, REST_NANOSECONDS = 150000000 };
  cudaEvent_t events[2 * TIMED_CALLS];
  double seconds[TIMED_CALLS];
  void *flush = NULL;
  check(cudaMalloc(&flush, FLUSH_BYTES));
  for (int i = 0; i < CS_COUNT(events); i++)
    check(cudaEventCreate(&events[i]));
  call(argument);
  check(cudaDeviceSynchronize());
  (void)nanosleep(&(struct timespec){.tv_nsec = REST_NANOSECONDS}, NULL);

  for (int i = 0; i < CS_COUNT(events); i += 2) {
    check(cudaMemsetAsync(flush, 0, FLUSH_BYTES, NULL));
    check(cudaEventRecord(events[i], NULL));
    call(argument);
    check(cudaEventRecord(events[i + 1], NULL));
  }
  check(cudaDeviceSynchronize());
  for (int i = 0; i < CS_COUNT(events); i += 2) {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, events[i], events[i + 1]));
    seconds[i / 2] = milliseconds / 1e3;
  }
  for (int i = 0; i < CS_COUNT(events); i++)
    check(cudaEventDestroy(events[i]));
  check(cudaFree(flush));
  return median(seconds, TIMED_CALLS);
}

typedef struct {
  double (*launch)(int processors);
  int processors;
  double *flop;
} peak_job;

static void run_loop(const void *argument) {
  const peak_job *job = argument;
  *job->flop = job->launch(job->processors);
  check(cudaGetLastError());
}

static double peak_flops(const char *kernel, int threads) {
  static double peaks[2];
  const bool hopper = strncmp(kernel, "hopper", strlen("hopper")) == 0;
  if (peaks[hopper] == 0) {
    double flop = 0;
    peak_job job = {hopper ? launch_wgmma_loop : launch_mma_loop, 0, &flop};
    check(cudaDeviceGetAttribute(&job.processors, cudaDevAttrMultiProcessorCount, 0));
    const double seconds = time_calls(run_loop, &job);
    peaks[hopper] = flop / seconds;
  }
  return peaks[hopper];
}

typedef struct {
  void *to, *from;
  size_t bytes;
} copy_job;

static void run_copy(const void *argument) {
  const copy_job *job = argument;
  check(cudaMemcpyAsync(job->to, job->from, job->bytes, cudaMemcpyDeviceToDevice, NULL));
}

static double copy_rate(size_t bytes, int threads) {
  copy_job job = {.bytes = bytes};
  check(cudaMalloc(&job.to, bytes));
  check(cudaMalloc(&job.from, bytes));
  check(cudaMemset(job.from, 0x5a, bytes));
  const double seconds = time_calls(run_copy, &job);
  check(cudaFree(job.to));
  check(cudaFree(job.from));
  return 2 * (double)bytes / seconds;
}

const meter cuda_meter = {time_calls, peak_flops, copy_rate};
