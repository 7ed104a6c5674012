/* The backend's one parallel loop. */
#include <fenv.h>
#include <omp.h>
#include <pthread.h>
#include <stdatomic.h>

#include "cpu.h"

typedef struct {
  int threads, workers;
  int64_t items;
  cs_task *task;
  const void *job;
} batch;

static bool forked;

static void note_fork(void) { forked = true; }

__attribute__((constructor)) static void watch_for_forks(void) {
  (void)pthread_atfork(NULL, NULL, note_fork);
}

int cs_workers_for(const convstep_context *context, double cycles) {
  const double worth_a_thread = 50000, useful = cycles / worth_a_thread;
  return useful >= context->threads ? context->threads : (int)cs_max((int64_t)useful, 1);
}

/* Each worker starts on a share of neighbouring items, the same in every call, and then helps the others. */
typedef struct {
  _Alignas(CS_CACHE_LINE) _Atomic int64_t taken;
} share;

/* In the default floating-point mode: a caller may have set flush-to-zero, on its own thread alone. */
static void work(const batch *b, share *shares, int worker) {
  fenv_t own_mode;
  (void)fegetenv(&own_mode);
  (void)fesetenv(FE_DFL_ENV);
  for (int i = 0; i < b->workers; i++) {
    const int owner = (worker + i) % b->workers;
    const int64_t first = b->items * owner / b->workers, count = b->items * (owner + 1) / b->workers - first;
    for (int64_t next = 0; shares[owner].taken < count && (next = shares[owner].taken++) < count;)
      b->task(b->job, first + next, worker);
  }
  (void)fesetenv(&own_mode);
}

/* libgomp ends the threads that a smaller team leaves out, and has to start them again for a larger one. So
 * the team always has its full size, and that of the caller's own regions if the caller asked for as many. */
static int team_size(const convstep_context *context) {
  return (int)cs_max(context->threads, cs_min(context->callers_threads, omp_get_max_threads()));
}

static void *run_team(void *argument) {
  const batch *b = argument;
  share shares[b->workers];
  for (int i = 0; i < b->workers; i++)
    atomic_init(&shares[i].taken, 0);
#pragma omp parallel num_threads(b->threads)
  if (omp_get_thread_num() < b->workers)
    work(b, shares, omp_get_thread_num());
  return NULL;
}

void cs_run_tasks(const convstep_context *context, int workers, int64_t items, cs_task *task,
                  const void *job) {
  const bool alone = workers == 1 || items == 1;
  batch b = {alone ? 1 : team_size(context), workers, items, task, job};
  pthread_t leader;
  if (!alone && !forked) {
    run_team(&b);
  } else if (!alone && pthread_create(&leader, NULL, run_team, &b) == 0) {
    /* libgomp would wait for the parent's team, which a child lacks. A new thread gets a new team. */
    (void)pthread_join(leader, NULL);
  } else {
    b.workers = 1;
    work(&b, &(share){0}, 0);
  }
}
