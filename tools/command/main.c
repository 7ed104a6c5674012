/* The convstep command: which one runs, and on which shapes. */
#include <errno.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "request.h"
#include "staging.h"

void finish(int status) {
  if (fflush(stdout) != 0 || ferror(stdout))
    fail("cannot write the output: %s", strerror(errno));
  exit(status);
}

convstep_context *open_requested(const request *r) {
  convstep_context *context = open_context(r->backend, r->kernel, r->threads);
  if (!context && r->kernel && r->backend == CONVSTEP_BACKEND_AUTO)
    context = open_context(CONVSTEP_BACKEND_CPU, r->kernel, r->threads);
  if (!context)
    fail("%s", convstep_last_error());
  return context;
}

static const char *default_set(const request *r, bool benchmarks) {
  if (!benchmarks)
    return "correctness";
  convstep_context *context = open_requested(r);
  const bool on_gpu = describe_context(context).backend == CONVSTEP_BACKEND_CUDA;
  convstep_context_destroy(context);
  return on_gpu ? "benchmark" : "quick";
}

/* Null if the word names none. */
static const convstep_operation *operation_named(const char *word) {
  static const convstep_operation all[] = {CONVSTEP_CONV3D, CONVSTEP_CONV1D, CONVSTEP_NORM_SILU,
                                           CONVSTEP_GROUP_NORM_SILU};
  for (int i = 0; i < CS_COUNT(all); i++)
    if (strcasecmp(word, operation_name(all[i])) == 0)
      return &all[i];
  return NULL;
}

/* A set has shapes of conv3d and conv1d. */
static bool add_set(request *r, const char *name, uint64_t seed, unsigned operations) {
  static request set;
  set.shape_count = 0;
  if (!add_shape_set(&set, name, seed))
    return false;
  for (const shape *s = set.shapes; s < set.shapes + set.shape_count; s++) {
    const int64_t *n = s->sizes;
    *next_shape(r) = *s;
    if (s->operation == CONVSTEP_CONV3D && operations >> CONVSTEP_NORM_SILU)
      *next_shape(r) = (shape){CONVSTEP_NORM_SILU, {n[0], n[1], n[3], n[4], n[5]}};
  }
  return true;
}

static void read_shapes(char **words, uint64_t seed, bool benchmarks, request *r) {
  unsigned operations = 0;
  for (char **word = words; *word; word++)
    operations |= operation_named(*word) ? 1U << *operation_named(*word) : 0;
  for (; *words; words++) {
    const char *problem = operation_named(*words) || add_set(r, *words, seed, operations)
                              ? NULL
                              : parse_shape(*words, next_shape(r));
    if (problem)
      fail("'%s' is no set and no shape: %s", *words, problem);
  }
  if (r->shape_count == 0)
    (void)add_set(r, default_set(r, benchmarks), seed, operations);
  /* The norms' shapes look alike, and are read as norm_silu's. */
  for (int i = 0, count = r->shape_count; i < count && operations >> CONVSTEP_GROUP_NORM_SILU & 1; i++)
    if (r->shapes[i].operation == CONVSTEP_NORM_SILU) {
      shape *twin = next_shape(r);
      *twin = r->shapes[i];
      twin->operation = CONVSTEP_GROUP_NORM_SILU;
    }
  int kept = 0;
  for (int i = 0; i < r->shape_count; i++)
    if (!operations || operations >> r->shapes[i].operation & 1)
      r->shapes[kept++] = r->shapes[i];
  if (kept == 0)
    fail("none of the shapes is for that operation");
  r->shape_count = kept;
}

int main(int count, char **arguments) {
  static request r;
  int (*const commands[])(const request *) = {run_info, run_demo, run_check, run_bench};
  const uint64_t seed = read_options(count, arguments, &r);
  if (optind == count) {
    (void)fputs(USAGE, stderr);
    return 2;
  }
  const char *name = arguments[optind];
  int (*const command)(const request *) =
      commands[CHOOSE("the command", name, "info", "demo", "check", "bench")];
  if (command == run_check || command == run_bench) {
    read_shapes(arguments + optind + 1, seed, command == run_bench, &r);
  } else {
    refuse_other_options(name, command == run_info ? "--backend --kernel --threads --json --variants"
                                                   : "--backend --kernel --threads");
    if (optind + 1 < count)
      fail("%s takes no shapes, but got '%s'", name, arguments[optind + 1]);
  }
  finish(command(&r));
}
