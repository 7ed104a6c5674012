#include <math.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "meter.h"
#include "trial.h"

static int ascending(const void *a, const void *b) {
  return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double median(double *values, int count) {
  qsort(values, (size_t)count, sizeof *values, ascending);
  return values[count / 2];
}

static double time_calls(void (*call)(const void *), const void *argument) {
  enum { FEWEST_CALLS = 3, ENOUGH_SECONDS = 5 };
  double seconds[TIMED_CALLS], total = 0;
  int count = 0;
  call(argument);
  for (; count < TIMED_CALLS && (count < FEWEST_CALLS || total < ENOUGH_SECONDS); total += seconds[count++]) {
    const double start = omp_get_wtime();
    call(argument);
    seconds[count] = omp_get_wtime() - start;
  }
  return median(seconds, count);
}

/* ---- Peaks: loops of independent multiplies, each of which returns its FLOP ---- */

enum { ROUNDS = 1 << 20 };

#if defined(__x86_64__)
#define REPEAT(registers, instruction)                                                                       \
  for (int round = 0; round < ROUNDS; round++)                                                               \
  __asm__ volatile(".irp r," registers "\n\t" instruction "\n\t.endr" ::                                     \
                       : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",     \
                         "xmm10", "xmm11", "xmm15")
#define TWELVE "0,1,2,3,4,5,6,7,8,9,10,11"

/* Whatever the registers held might be denormal, and slow. */
#define AVX_LOOP(name, instruction, flop)                                                                    \
  __attribute__((target("avx"))) static double name(void) {                                                  \
    __builtin_ia32_vzeroall();                                                                               \
    REPEAT(TWELVE, instruction);                                                                             \
    __builtin_ia32_vzeroall();                                                                               \
    return 12.0 * ROUNDS * (flop);                                                                           \
  }
AVX_LOOP(avx2_loop, "vfmadd231ps %%ymm15, %%ymm15, %%ymm\\r", 16)
AVX_LOOP(avx512_loop, "vfmadd231ps %%zmm15, %%zmm15, %%zmm\\r", 32)
AVX_LOOP(avx512bf16_loop, "vdpbf16ps %%zmm15, %%zmm15, %%zmm\\r", 64)

static double amx_loop(void) {
  static const uint8_t shapes[64] = {1, [16] = 64, 0, 64,        0,  64, 0,  64, 0, 64,
                                     0, 64,        0, [48] = 16, 16, 16, 16, 16, 16};
  __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
  REPEAT("0,1,2,3", "tdpbf16ps %%tmm5, %%tmm4, %%tmm\\r");
  __asm__ volatile("tilerelease");
  return 4.0 * ROUNDS * 16 * 16 * 32 * 2;
}
#endif

static double baseline_loop(void) {
  enum { CHAINS = 12 };
  typedef float vector __attribute__((vector_size(16)));
  static volatile vector source = {1, 1, 1, 1};
  const vector one = source;
  vector sums[CHAINS];
  for (int i = 0; i < CHAINS; i++)
    sums[i] = source;
  for (int round = 0; round < ROUNDS; round++)
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++)
      sums[i] = sums[i] * one + one;
  for (int i = 1; i < CHAINS; i++)
    sums[0] += sums[i];
  return sums[0][0] + sums[0][1] + sums[0][2] + sums[0][3] > 0 ? 8.0 * CHAINS * ROUNDS : 0;
}

typedef struct {
  double (*loop)(void);
  int threads;
  double *flop;
} peak_job;

static void run_loops(const void *argument) {
  const peak_job *job = argument;
  double flop = 0;
#pragma omp parallel num_threads(job->threads) reduction(+ : flop)
  flop += job->loop();
  *job->flop = flop;
}

static double peak_flops(const char *kernel, int threads) {
  static const struct {
    const char *kernel;
    double (*loop)(void);
  } loops[] = {
#if defined(__x86_64__)
    {"amx", amx_loop},
    {"avx512bf16", avx512bf16_loop},
    {"avx512", avx512_loop},
    {"avx2", avx2_loop},
#endif
    {"baseline", baseline_loop}
  };
  double flop = NAN, seconds = 1;
  for (int i = 0; i < CS_COUNT(loops); i++)
    if (strcmp(kernel, loops[i].kernel) == 0)
      seconds = time_calls(run_loops, &(peak_job){loops[i].loop, threads, &flop});
  return flop / seconds;
}

/* ---- Copies ---- */

typedef struct {
  char *to;
  const char *from;
  size_t bytes;
  int threads;
} copy_job;

static void run_copy(const void *argument) {
  const copy_job *job = argument;
  const size_t share = job->bytes / (size_t)job->threads;
#pragma omp parallel for num_threads(job->threads)
  for (size_t i = 0; i < (size_t)job->threads; i++)
    memcpy(job->to + i * share, job->from + i * share, share);
}

/* In memory of the kind that the trials have. */
static double copy_rate(size_t bytes, int threads) {
  trial memory = {0};
  const int64_t elements = (int64_t)bytes / 2;
  const copy_job job = {trial_tensor(&memory, CONVSTEP_BF16, 1, &elements, DENSE, true).data,
                        trial_tensor(&memory, CONVSTEP_BF16, 1, &elements, DENSE, false).data, bytes,
                        threads};
  const double seconds = time_calls(run_copy, &job);
  trial_free(&memory);
  return 2 * (double)bytes / seconds;
}

const meter *meter_for(convstep_backend backend) {
  static const meter cpu_meter = {time_calls, peak_flops, copy_rate};
#ifdef WITH_CUDA
  if (backend == CONVSTEP_BACKEND_CUDA)
    return &cuda_meter;
#endif
  return &cpu_meter;
}
