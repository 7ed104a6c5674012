/* Contexts, and how the library behaves as a guest in a process. */
#include <dlfcn.h>
#include <ftw.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../backends/cpu/cpu.h"
#include "kernels.h"

static convstep_context_info describe_new(convstep_backend backend, int threads) {
  convstep_context *context = open_context(backend, NULL, threads);
  const convstep_context_info info = describe_context(context);
  convstep_context_destroy(context);
  return info;
}

static convstep_status create(convstep_context_options options) {
  convstep_context *context = NULL;
  options.struct_size = sizeof options;
  const convstep_status status = convstep_context_create(&options, &context);
  cr_expect_eq(context != NULL, status == CONVSTEP_OK);
  convstep_context_destroy(context);
  return status;
}

Test(context, auto_prefers_cuda_unless_the_environment_says_otherwise) {
  unsetenv("CONVSTEP_BACKEND");
  const bool has_cuda = create((convstep_context_options){.backend = CONVSTEP_BACKEND_CUDA}) == CONVSTEP_OK;
  cr_expect_eq(describe_new(CONVSTEP_BACKEND_AUTO, 0).backend,
               has_cuda ? CONVSTEP_BACKEND_CUDA : CONVSTEP_BACKEND_CPU);
  setenv("CONVSTEP_BACKEND", "Reference", 1);
  cr_expect_eq(describe_new(CONVSTEP_BACKEND_AUTO, 0).backend, CONVSTEP_BACKEND_REFERENCE);
  cr_expect_eq(describe_new(CONVSTEP_BACKEND_CPU, 0).backend, CONVSTEP_BACKEND_CPU);
  setenv("CONVSTEP_BACKEND", "gpu", 1);
  cr_expect_eq(create((convstep_context_options){0}), CONVSTEP_ERROR_ARGUMENT);
  cr_expect(strstr(convstep_last_error(), "CONVSTEP_BACKEND is 'gpu'"));
}

Test(context, falling_back_to_the_cpu_keeps_the_last_message) {
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  cr_expect_eq(create((convstep_context_options){.threads = -1}), CONVSTEP_ERROR_ARGUMENT);
  cr_expect_eq(create((convstep_context_options){0}), CONVSTEP_OK);
  cr_expect(strstr(convstep_last_error(), "threads is -1"));
}

Test(context, what_is_absent_is_an_error) {
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  setenv("CONVSTEP_MAX_ISA", "BASELINE", 1);
  cr_expect_eq(create((convstep_context_options){.backend = CONVSTEP_BACKEND_CUDA}),
               CONVSTEP_ERROR_UNAVAILABLE);
  cr_expect(strstr(convstep_last_error(), "backend cuda"));
  cr_expect_eq(create((convstep_context_options){.device = 99}), CONVSTEP_ERROR_UNAVAILABLE);
  cr_expect_eq(create((convstep_context_options){.kernel = "hopper"}), CONVSTEP_ERROR_UNAVAILABLE);
  cr_expect_eq(create((convstep_context_options){.kernel = "avx2"}), CONVSTEP_ERROR_UNAVAILABLE);
  cr_expect_eq(create((convstep_context_options){.kernel = "Baseline"}), CONVSTEP_OK);
  cr_expect_eq(create((convstep_context_options){.threads = -1}), CONVSTEP_ERROR_ARGUMENT);
  setenv("CONVSTEP_MAX_ISA", "sse9", 1);
  cr_expect_eq(create((convstep_context_options){0}), CONVSTEP_ERROR_ARGUMENT);
}

Test(context, the_team_respects_the_affinity_mask) {
  cpu_set_t one = {0};
  CPU_SET(sched_getcpu(), &one);
  cr_assert_eq(sched_setaffinity(0, sizeof one, &one), 0);
  cr_expect_eq(describe_new(CONVSTEP_BACKEND_CPU, 0).threads, 1);
  cr_expect_eq(describe_new(CONVSTEP_BACKEND_CPU, 8).threads, 1);
}

/* Makes the folders on the way. */
static void write_file(const char *root, const char *name, const char *text) {
  char path[PATH_MAX];
  (void)snprintf(path, sizeof path, "%s/%s", root, name);
  for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = '\0';
    (void)mkdir(path, S_IRWXU);
  }
  FILE *file = fopen(path, "w");
  cr_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
  return remove(path);
}

Test(context, cgroup_quotas) {
  char root[] = "cgroups-XXXXXX";
  cr_assert_not_null(mkdtemp(root));
  cr_expect_eq(cs_cpu_quota(root), INT_MAX);
  write_file(root, "proc/self/cgroup", "0::/pod/app\n");
  write_file(root, "sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  cr_expect_eq(cs_cpu_quota(root), INT_MAX);
  write_file(root, "sys/fs/cgroup/pod/cpu.max", "350000 100000\n");
  cr_expect_eq(cs_cpu_quota(root), 3);
  write_file(root, "proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n");
  write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  write_file(root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  cr_expect_eq(cs_cpu_quota(root), 1);
  cr_expect_eq(nftw(root, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}

static int count_threads(void) {
  struct stat tasks;
  cr_assert_eq(stat("/proc/self/task", &tasks), 0);
  return (int)tasks.st_nlink;
}

static bool runs_right(const convstep_context *context, trial t) {
  sample want = expect_on(&t, true, 1); /* on one thread, so that any team is the context's */
  must(run_trial(context, &t));
  sample got = observe(&t, &want);
  const bool right = compare(&got, &want).ok;
  sample_free(&got);
  sample_free(&want);
  trial_free(&t);
  return right;
}

static const conv3d_case worth_a_team = {1, 32, 32, 2, 24, 48};

Test(process, a_small_call_wakes_no_team) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_CPU, NULL, 0);
  const int before = count_threads();
  cr_expect(runs_right(context, conv1d_trial(&(conv1d_case){1, 8192})));
  cr_expect(runs_right(context, conv3d_trial(&(conv3d_case){1, 4, 4, 1, 2, 4})));
  cr_expect(runs_right(context, norm_trial(&(norm_case){1, 96, 1, 4, 8})));
  cr_expect_eq(count_threads(), before);
  cr_expect(runs_right(context, conv3d_trial(&worth_a_team)));
  cr_expect_eq(count_threads() > before, describe_context(context).threads > 1, "but a large call does");
  convstep_context_destroy(context);
}

Test(process, a_forked_child_gets_right_results, .timeout = 120) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_CPU, NULL, 0);
  cr_assert(runs_right(context, conv3d_trial(&worth_a_team)));
  const pid_t child = fork();
  if (child == 0) {
    alarm(100);
    _exit(!runs_right(context, conv3d_trial(&worth_a_team)));
  }
  int status = -1;
  cr_assert_eq(waitpid(child, &status, 0), child);
  cr_expect_eq(status, 0);
  convstep_context_destroy(context);
}

typedef struct {
  const convstep_context *context;
  pthread_barrier_t *all_failed;
  int number;
  bool right, own_message;
} caller;

static void *call_from_thread(void *argument) {
  caller *c = argument;
  char expected[32];
  c->right = runs_right(c->context, conv3d_trial(&worth_a_team)) &&
             runs_right(c->context, conv1d_trial(&(conv1d_case){99, 2048}));
  (void)convstep_conv3d_step(c->context,
                             &(convstep_conv3d_args){sizeof(convstep_conv3d_args), .math = 10 + c->number});
  (void)pthread_barrier_wait(c->all_failed);
  (void)snprintf(expected, sizeof expected, "math is %d,", 10 + c->number);
  c->own_message = strstr(convstep_last_error(), expected);
  return NULL;
}

Test(process, threads_share_a_context_but_not_their_messages) {
  enum { CALLERS = 6 };
  convstep_context *contexts[] = {open_context(CONVSTEP_BACKEND_AUTO, NULL, 0),
                                  open_context(CONVSTEP_BACKEND_CPU, NULL, 0)};
  pthread_barrier_t all_failed;
  pthread_t threads[CALLERS];
  caller callers[CALLERS];
  cr_assert_eq(pthread_barrier_init(&all_failed, NULL, CALLERS), 0);
  for (int i = 0; i < CALLERS; i++) {
    callers[i] = (caller){contexts[i % 2], &all_failed, i};
    cr_assert_eq(pthread_create(&threads[i], NULL, call_from_thread, &callers[i]), 0);
  }
  for (int i = 0; i < CALLERS; i++) {
    cr_assert_eq(pthread_join(threads[i], NULL), 0);
    cr_expect(callers[i].right && callers[i].own_message, "thread %d", i);
  }
  convstep_context_destroy(contexts[0]);
  convstep_context_destroy(contexts[1]);
}

static long peak_kibibytes(void) {
  struct rusage usage;
  cr_assert_eq(getrusage(RUSAGE_SELF, &usage), 0);
  return usage.ru_maxrss;
}

Test(process, memory_stays_flat_over_100000_steps) {
  convstep_context *context = open_context(CONVSTEP_BACKEND_AUTO, NULL, 0);
  trial trials[] = {conv3d_trial(&(conv3d_case){1, 1, 1, 1, 1, 1, .packed = true}),
                    conv1d_trial(&(conv1d_case){1, 16})};
  staged steps[2];
  long settled = 0;
  for (int i = 0; i < 110000; i++) {
    if (i < 2)
      must(stage(context, &trials[i], &steps[i]));
    run_staged(&steps[i % 2]);
    settled = i == 10000 ? peak_kibibytes() : settled;
  }
  cr_expect_lt(peak_kibibytes() - settled, 1024);
  for (int i = 0; i < 2; i++) {
    unstage(&steps[i]);
    trial_free(&trials[i]);
  }
  convstep_context_destroy(context);
}

Test(process, an_impossible_allocation_is_a_status) {
  for (convstep_backend backend = CONVSTEP_BACKEND_CUDA; backend <= CONVSTEP_BACKEND_CPU; backend++) {
    convstep_context *context = open_context(backend, NULL, 0);
    void *memory = NULL;
    if (context) {
      cr_expect_eq(convstep_alloc(context, (size_t)1 << 60, &memory), CONVSTEP_ERROR_MEMORY);
      cr_expect(strstr(convstep_last_error(), "memory"), "%s", convstep_last_error());
      cr_expect(runs_right(context, conv1d_trial(&(conv1d_case){3, 64})));
    }
    convstep_context_destroy(context);
  }
}

/* CUDA refuses a launch on the default stream while a stream that would wait for it is being captured. */
Test(process, a_refused_launch_is_a_status_and_the_context_goes_on, .init = skip_without_cuda) {
  enum { BLOCKING = 0, RELAXED = 2 };
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *stream = NULL, *graph = NULL;
  cr_assert_not_null(driver);
  int (*create_stream)(void **, unsigned) = dlsym(driver, "cuStreamCreate");
  int (*begin_capture)(void *, int) = dlsym(driver, "cuStreamBeginCapture_v2");
  int (*end_capture)(void *, void **) = dlsym(driver, "cuStreamEndCapture");
  convstep_context *context = open_context(CONVSTEP_BACKEND_CUDA, NULL, 0);
  trial trials[] = {conv3d_trial(&worth_a_team), conv1d_trial(&(conv1d_case){3, 64}),
                    norm_trial(&(norm_case){1, 8, 1, 2, 3}),
                    norm_trial(&(norm_case){1, 8, 1, 2, 3, .groups = 2})};
  for (trial *t = trials; t < trials + CS_COUNT(trials); t++) {
    staged s;
    must(stage(context, t, &s));
    cr_assert(create_stream(&stream, BLOCKING) == 0 && begin_capture(stream, RELAXED) == 0);
    cr_expect_eq(run_step(context, t->operation, &s.args), CONVSTEP_ERROR_DEVICE);
    cr_expect(strstr(convstep_last_error(), "CUDA failed in"), "%s", convstep_last_error());
    (void)end_capture(stream, &graph); /* fails too, but ends it */
    unstage(&s);
    cr_expect(runs_right(context, *t));
  }
  convstep_context_destroy(context);
}

/* A fault on the device is for good: CUDA fails every later call of the process. */
Test(process, a_cuda_error_is_a_status) {
  convstep_context *context = NULL;
  if (convstep_context_create(&(convstep_context_options){sizeof(convstep_context_options),
                                                          CONVSTEP_BACKEND_CUDA, .trust_pointers = true},
                              &context) != CONVSTEP_OK)
    cr_skip_test("no CUDA device");
  trial t = conv1d_trial(&(conv1d_case){3, 64});
  staged s;
  must(stage(context, &t, &s));
  s.args.conv1d.y.data = t.blocks[0].data + t.blocks[0].bytes; /* a guard page */
  run_staged(&s);
  cr_expect_eq(convstep_synchronize(context, NULL), CONVSTEP_ERROR_DEVICE);
  cr_expect_eq(convstep_conv1d_step(context, &s.args.conv1d), CONVSTEP_ERROR_DEVICE);
  convstep_context_destroy(context);
}
