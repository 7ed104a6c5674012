/* A trial made ready on a context: its tensors there, its weights packed if it says so, and a poisoned
 * workspace. */
#ifndef STAGING_H
#define STAGING_H

#include "trial.h"

/* That of the Python package. */
enum { WORKSPACE_LIMIT = 1000000000 };

typedef struct staged {
  const convstep_context *context;
  trial *source;
  step_args args;
  bool on_device;
  char *copies[MAX_TENSORS];
  void *packed_buffer, *workspace;
  convstep_packed_weight packed;
  convstep_plan plan;
} staged;

convstep_status plan_step(const convstep_context *context, convstep_operation operation,
                          const step_args *args, convstep_plan *plan);
convstep_status run_step(const convstep_context *context, convstep_operation operation,
                         const step_args *args);

/* Fails, with nothing left to release, if the context's kernel declines the trial. */
convstep_status stage(const convstep_context *context, trial *t, staged *s);

static inline void run_staged(const staged *s) { must(run_step(s->context, s->source->operation, &s->args)); }

/* Brings the step's outputs, or all its tensors, back into the trial. */
void fetch(const staged *s, bool everything);

void unstage(staged *s);

/* All of the above, once. */
convstep_status run_trial(const convstep_context *context, trial *t);

/* `kernel` may be null. Returns null if the backend or the kernel is unavailable. */
convstep_context *open_context(convstep_backend backend, const char *kernel, int threads);

convstep_context_info describe_context(const convstep_context *context);
convstep_kernel_info kernel_at(const convstep_context *context, int index);

#endif
