/* One test for each kernel, so that the report shows which ones the other tests could not run. */
#include <criterion/criterion.h>
#include <criterion/parameterized.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "kernels.h"

typedef struct {
  convstep_backend backend;
  char name[16];
} named;

static named known[] = {
    {CONVSTEP_BACKEND_CUDA, "cuda"},  {CONVSTEP_BACKEND_CUDA, "staged"}, {CONVSTEP_BACKEND_CUDA, "hopper"},
    {CONVSTEP_BACKEND_CUDA, "mma"},   {CONVSTEP_BACKEND_CUDA, "prompt"}, {CONVSTEP_BACKEND_CUDA, "stream"},
    {CONVSTEP_BACKEND_CPU, "cpu"},    {CONVSTEP_BACKEND_CPU, "amx"},     {CONVSTEP_BACKEND_CPU, "avx512bf16"},
    {CONVSTEP_BACKEND_CPU, "avx512"}, {CONVSTEP_BACKEND_CPU, "avx2"},    {CONVSTEP_BACKEND_CPU, "baseline"}};

static bool is_available(const named *n) {
  const bool is_backend = strcmp(n->name, "cuda") == 0 || strcmp(n->name, "cpu") == 0;
  convstep_context *context = open_context(n->backend, is_backend ? NULL : n->name, 0);
  convstep_context_destroy(context);
  return context;
}

static const named *find(const char *name) {
  for (int i = 0; i < CS_COUNT(known); i++)
    if (strcasecmp(name, known[i].name) == 0)
      return &known[i];
  return NULL;
}

ParameterizedTestParameters(availability, kernel) {
  return cr_make_param_array(named, known, CS_COUNT(known));
}

ParameterizedTest(named *n, availability, kernel) {
  if (!is_available(n)) {
    (void)fprintf(stderr, "skipped %s: %s\n", n->name,
                  convstep_last_error()); /* a warning would fail the run */
    cr_skip_test();
  }
}

Test(availability, every_kernel_is_listed) {
  for (convstep_operation operation = CONVSTEP_CONV3D; operation <= CONVSTEP_GROUP_NORM_SILU; operation++)
    EACH_KERNEL(k, operation)
      cr_expect(k->is_variant || find(k->name), "add %s to this file's list", k->name);
}

Test(availability, required_kernels_are_there) {
  const char *required = getenv("CONVSTEP_REQUIRE");
  char *names = strdup(required ? required : ""), *rest = NULL;
  for (const char *name = strtok_r(names, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
    cr_assert_not_null(find(name), "CONVSTEP_REQUIRE names '%s', which is no backend and no kernel", name);
    const bool available = is_available(find(name));
    cr_expect(available, "CONVSTEP_REQUIRE: %s", convstep_last_error());
  }
  free(names);
}
