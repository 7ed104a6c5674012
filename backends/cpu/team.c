/* The backend's one parallel loop. */
#include <omp.h>
#include <pthread.h>

#include "cpu.h"

typedef struct {
  int workers;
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

static void *run_team(void *argument) {
  const batch *b = argument;
#pragma omp parallel for num_threads(b->workers) schedule(dynamic)
  for (int64_t item = 0; item < b->items; item++)
    b->task(b->job, item, omp_get_thread_num());
  return NULL;
}

void cs_run_tasks(int workers, int64_t items, cs_task *task, const void *job) {
  batch b = {workers, items, task, job};
  const bool alone = workers == 1 || items == 1;
  pthread_t leader;
  if (!alone && !forked) {
    run_team(&b);
  } else if (!alone && pthread_create(&leader, NULL, run_team, &b) == 0) {
    /* libgomp would wait for the parent's team, which a child lacks. A new thread gets a new team. */
    (void)pthread_join(leader, NULL);
  } else {
    for (int64_t item = 0; item < items; item++)
      task(job, item, 0);
  }
}
