/* Contexts, and the memory helpers on their backends. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "check.h"
#include "dispatch.h"

enum { MAX_THREADS = 4096 };

static const cs_backend *const backends[] = {[CONVSTEP_BACKEND_CUDA] = &cs_cuda_backend,
                                             [CONVSTEP_BACKEND_CPU] = &cs_cpu_backend,
                                             [CONVSTEP_BACKEND_REFERENCE] = &cs_reference_backend};

static convstep_status backend_from_environment(convstep_backend *backend) {
  const char *name = getenv("CONVSTEP_BACKEND");
  if (!name || !*name || strcasecmp(name, "auto") == 0)
    return CONVSTEP_OK;
  for (int i = CONVSTEP_BACKEND_CUDA; i < CS_COUNT(backends); i++)
    if (strcasecmp(name, backends[i]->name) == 0) {
      *backend = backends[i]->id;
      return CONVSTEP_OK;
    }
  return cs_fail(CONVSTEP_ERROR_ARGUMENT,
                 "CONVSTEP_BACKEND is '%.64s', expected auto, cuda, cpu or reference", name);
}

static convstep_status open_backend(convstep_context *context, convstep_backend backend) {
  context->backend = backends[backend];
  if (backend != CONVSTEP_BACKEND_CUDA)
    context->device = 0;
  return context->backend->open(context);
}

/* A missing GPU is no failure here, so the thread keeps its earlier message. */
static convstep_status open_best_backend(convstep_context *context) {
  char earlier[CS_MESSAGE_BYTES];
  (void)snprintf(earlier, sizeof earlier, "%s", convstep_last_error());
  const convstep_status status = open_backend(context, CONVSTEP_BACKEND_CUDA);
  if (status != CONVSTEP_ERROR_UNAVAILABLE || context->device != 0 || context->gpu_trouble == CS_BAD_DRIVER)
    return status;
  static atomic_flag warned = ATOMIC_FLAG_INIT;
  if (context->verbose || (context->gpu_trouble == CS_OLD_CARD && !atomic_flag_test_and_set(&warned)))
    (void)fprintf(stderr, "convstep: using the CPU: %s\n", convstep_last_error());
  (void)cs_fail(CONVSTEP_OK, "%s", earlier);
  return open_backend(context, CONVSTEP_BACKEND_CPU);
}

static convstep_status read_options(const convstep_context_options *theirs,
                                    convstep_context_options *options) {
  if (theirs)
    CS_TRY(cs_read_struct("options", theirs, CS_SIZE_THROUGH(convstep_context_options, kernel), options,
                          sizeof *options));
  CS_TRY(cs_check_option("backend", (int)options->backend, CS_COUNT(backends), "convstep_backend"));
  if (options->device < 0)
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "device is %d, expected 0 or more", options->device);
  if (options->threads < 0 || options->threads > MAX_THREADS)
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "threads is %d, expected 0 to %d", options->threads, MAX_THREADS);
  return options->backend == CONVSTEP_BACKEND_AUTO ? backend_from_environment(&options->backend)
                                                   : CONVSTEP_OK;
}

convstep_status convstep_context_create(const convstep_context_options *options, convstep_context **context) {
  convstep_context_options wanted = {0};
  CS_TRY(cs_check_pointer("context", context));
  CS_TRY(read_options(options, &wanted));
  convstep_context *made = malloc(sizeof *made);
  if (!made)
    return cs_fail(CONVSTEP_ERROR_MEMORY, "no memory for a context");
  const char *verbose = getenv("CONVSTEP_VERBOSE");
  *made = (convstep_context){.device = wanted.device,
                             .threads = wanted.threads,
                             .trust_pointers = wanted.trust_pointers,
                             .verbose = verbose && strcmp(verbose, "1") == 0,
                             .forced_variant = -1,
                             .workspace_limit = wanted.workspace_limit};
  convstep_status status =
      wanted.backend == CONVSTEP_BACKEND_AUTO ? open_best_backend(made) : open_backend(made, wanted.backend);
  if (status == CONVSTEP_OK && wanted.kernel)
    status = cs_force_kernel(made, wanted.kernel);
  if (status == CONVSTEP_OK)
    *context = made;
  else
    convstep_context_destroy(made);
  return status;
}

void convstep_context_destroy(convstep_context *context) {
  if (!context)
    return;
  if (context->state && context->backend->close)
    context->backend->close(context);
  free(context->state);
  free(context);
}

convstep_status convstep_context_describe(const convstep_context *context, convstep_context_info *info) {
  CS_TRY(cs_check_pointer("context", context));
  const convstep_context_info ours = {.backend = context->backend->id,
                                      .device = context->device,
                                      .threads = context->threads,
                                      .backend_name = context->backend->name,
                                      .hardware = context->hardware};
  return cs_write_struct("info", info, CS_SIZE_THROUGH(convstep_context_info, hardware), &ours, sizeof ours);
}

convstep_status convstep_alloc(const convstep_context *context, size_t bytes, void **memory) {
  CS_TRY(cs_check_pointer("context", context));
  CS_TRY(cs_check_pointer("memory", memory));
  if (context->backend->alloc)
    return context->backend->alloc(context, bytes, memory);
  if (posix_memalign(memory, CS_ALIGNMENT, bytes) != 0)
    return cs_fail(CONVSTEP_ERROR_MEMORY, "no memory for %zu bytes", bytes);
  return CONVSTEP_OK;
}

convstep_status convstep_free(const convstep_context *context, void *memory) {
  CS_TRY(cs_check_pointer("context", context));
  if (context->backend->free)
    return context->backend->free(context, memory);
  free(memory);
  return CONVSTEP_OK;
}

convstep_status convstep_copy(const convstep_context *context, void *to, const void *from, size_t bytes) {
  CS_TRY(cs_check_pointer("context", context));
  if (bytes == 0)
    return CONVSTEP_OK;
  CS_TRY(cs_check_pointer("to", to));
  CS_TRY(cs_check_pointer("from", from));
  if (context->backend->copy)
    return context->backend->copy(context, to, from, bytes);
  memmove(to, from, bytes);
  return CONVSTEP_OK;
}

convstep_status convstep_synchronize(const convstep_context *context, void *stream) {
  CS_TRY(cs_check_pointer("context", context));
  return context->backend->synchronize ? context->backend->synchronize(context, stream) : CONVSTEP_OK;
}
