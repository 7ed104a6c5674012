/* Sizes past the limits are refused at once, and below them the workspace grows no faster than the job. */
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

#include "kernels.h"

enum { B, CIN, COUT, TC, H, W, SIZES };

/* conv1d takes B, Cin and Tc as its rows, channels and tokens. */
static step_args sized(convstep_operation operation, const int64_t n[SIZES], convstep_math math) {
  const convstep_tensor x = nowhere(5, (int64_t[]){n[B], n[CIN], n[TC], n[H], n[W]}),
                        tokens = nowhere(3, x.shape), state = nowhere(3, (int64_t[]){n[B], n[CIN], 3});
  if (operation == CONVSTEP_NORM_SILU)
    return (step_args){.norm = {sizeof(convstep_norm_silu_args), x, nowhere(1, &n[CIN]), x}};
  if (operation == CONVSTEP_GROUP_NORM_SILU)
    return (step_args){.group_norm = {sizeof(convstep_group_norm_silu_args), x, .y = x, .groups = 1}};
  if (operation == CONVSTEP_CONV1D)
    return (step_args){.conv1d = {sizeof(convstep_conv1d_args), tokens, state,
                                  nowhere(2, (int64_t[]){n[CIN], 4}), .y = tokens, .state_out = state}};
  return (step_args){
      .conv3d = {sizeof(convstep_conv3d_args), x, .weight = nowhere(5, (int64_t[]){n[COUT], n[CIN], 3, 3, 3}),
                 .y = nowhere(5, (int64_t[]){n[B], n[COUT], n[TC], n[H], n[W]}), .math = math}};
}

/* From here on the process may map 16 MB more, and is killed after about two more seconds of CPU time. */
static void cap_memory_and_time(void) {
  char pages[64];
  struct rusage used;
  FILE *file = fopen("/proc/self/statm", "r");
  cr_assert(file && fgets(pages, sizeof pages, file) && fclose(file) == 0);
  cr_assert_eq(getrusage(RUSAGE_SELF, &used), 0);
  const rlim_t bytes = strtoull(pages, NULL, 10) * (rlim_t)sysconf(_SC_PAGESIZE) + (16 << 20),
               seconds = (rlim_t)(used.ru_utime.tv_sec + used.ru_stime.tv_sec) + 3;
  cr_assert_eq(setrlimit(RLIMIT_AS, &(struct rlimit){bytes, bytes}), 0);
  cr_assert_eq(setrlimit(RLIMIT_CPU, &(struct rlimit){seconds, seconds}), 0);
}

#define LONGEST CONVSTEP_MAX_SIZE
#define WIDEST CONVSTEP_MAX_CHANNELS

/* Each is at a limit, which one more in dimension `grows` passes. */
static const struct {
  convstep_operation operation;
  int grows;
  int64_t sizes[SIZES];
} edges[] = {{CONVSTEP_CONV3D, B, {LONGEST, 1, 1, 1, 1, 1}},
             {CONVSTEP_CONV3D, CIN, {1, WIDEST, 1, 1, 1, 1}},
             {CONVSTEP_CONV3D, COUT, {1, 1, WIDEST, 1, 1, 1}},
             {CONVSTEP_CONV3D, TC, {1, 1, 1, LONGEST, 1, 1}},
             {CONVSTEP_CONV3D, H, {1, 1, 1, 1, LONGEST, 1}},
             {CONVSTEP_CONV3D, W, {1, 1, 1, 1, 1, LONGEST}},
             {CONVSTEP_CONV3D, W, {1, 1024, 1, 1, 32768, 32768}},
             {CONVSTEP_CONV3D, W, {1, 1, 1024, 1, 32768, 32768}},
             {CONVSTEP_CONV1D, B, {LONGEST, 1, 0, 1}},
             {CONVSTEP_CONV1D, CIN, {1, LONGEST, 0, 1}},
             {CONVSTEP_CONV1D, TC, {1, 1, 0, LONGEST}},
             {CONVSTEP_CONV1D, TC, {32768, 32768, 0, 1024}},
             {CONVSTEP_NORM_SILU, CIN, {1, WIDEST, 0, 1, 1, 1}},
             {CONVSTEP_NORM_SILU, W, {1, 1, 0, 1, 1, LONGEST}},
             {CONVSTEP_NORM_SILU, W, {1, 1024, 0, 1, 32768, 32768}},
             {CONVSTEP_GROUP_NORM_SILU, CIN, {1, WIDEST, 0, 1, 1, 1}},
             {CONVSTEP_GROUP_NORM_SILU, W, {1, 1024, 0, 1, 32768, 32768}}};

Test(limits, one_past_each_is_refused_under_a_cap_on_memory_and_time) {
  convstep_context *cpu = open_context(CONVSTEP_BACKEND_CPU, NULL, 0),
                   *best = open_context(CONVSTEP_BACKEND_AUTO, NULL, 0);
  cap_memory_and_time();
  for (int i = 0; i < CS_COUNT(edges); i++) {
    __typeof__(edges[0]) *edge = &edges[i];
    int64_t n[SIZES];
    for (int d = 0; d < SIZES; d++)
      n[d] = edge->sizes[d] + (d == edge->grows);
    const step_args at = sized(edge->operation, edge->sizes, CONVSTEP_MATH_FAST),
                    past = sized(edge->operation, n, CONVSTEP_MATH_FAST);
    convstep_plan plan;
    cr_expect_eq(plan_step(cpu, edge->operation, &at, &plan), CONVSTEP_OK, "edge %d: %s", i,
                 convstep_last_error());
    cr_expect_eq(plan_step(best, edge->operation, &past, &plan), CONVSTEP_ERROR_SHAPE, "edge %d", i);
    cr_expect_eq(run_step(best, edge->operation, &past), CONVSTEP_ERROR_SHAPE, "edge %d", i);
  }
  convstep_context_destroy(cpu);
  convstep_context_destroy(best);
}

static size_t workspace_of(const kernel *k, convstep_operation operation, const int64_t n[SIZES],
                           convstep_math math) {
  const step_args args = sized(operation, n, math);
  convstep_plan plan;
  must(plan_step(k->context, operation, &args, &plan));
  return plan.workspace_bytes;
}

Test(limits, ten_times_the_job_takes_at_most_ten_times_the_workspace) {
  const int64_t usual[SIZES] = {1, 128, 128, 3, 256, 288};
  for (convstep_operation operation = CONVSTEP_CONV3D; operation <= CONVSTEP_GROUP_NORM_SILU; operation++)
    EACH_KERNEL(k, operation)
      for (int i = 0; i < 2 * SIZES && takes_every_step(k); i++) {
        int64_t n[SIZES];
        for (int d = 0; d < SIZES; d++)
          n[d] = usual[d] * (d == i / 2 ? 10 : 1);
        const size_t before = workspace_of(k, operation, usual, i % 2),
                     after = workspace_of(k, operation, n, i % 2);
        /* The capped scratch may jump: on CUDA where tiles come to be shared out, and on the CPU where
         * the input channels outgrow L2, so that larger tiles cost nothing more. */
        const bool jumps =
            operation == CONVSTEP_CONV3D && (k->backend == CONVSTEP_BACKEND_CUDA || i / 2 == CIN);
        const size_t fixed = jumps ? CONVSTEP_MAX_SCRATCH_BYTES : 0;
        cr_expect_leq(after, 10 * before + fixed, "%s, dimension %d, math %d: %zu bytes, then %zu", k->name,
                      i / 2, i % 2, before, after);
      }
}
