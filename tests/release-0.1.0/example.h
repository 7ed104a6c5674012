/* What the C examples share: dense bf16 tensors on whichever backend the context has. */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <convstep.h>
#include <stdio.h>
#include <stdlib.h>

static void check(convstep_status status) {
  if (status != CONVSTEP_OK) {
    (void)fprintf(stderr, "%s\n", convstep_last_error());
    exit(EXIT_FAILURE);
  }
}

static convstep_tensor filled(const convstep_context *context, int32_t rank, const int64_t *shape,
                              float value) {
  convstep_tensor tensor = convstep_dense(NULL, CONVSTEP_BF16, rank, shape);
  const size_t count = (size_t)(shape[0] * tensor.strides[0]);
  uint16_t *values = malloc(count * sizeof *values);
  for (size_t i = 0; i < count; i++)
    check(convstep_from_float(values ? values + i : NULL, CONVSTEP_BF16, &value, 1));
  check(convstep_alloc(context, count * sizeof *values, &tensor.data));
  check(convstep_copy(context, tensor.data, values, count * sizeof *values));
  free(values);
  return tensor;
}

static float value_at(const convstep_context *context, convstep_tensor tensor, size_t index) {
  uint16_t bits = 0;
  float value = 0;
  check(convstep_copy(context, &bits, (uint16_t *)tensor.data + index, sizeof bits));
  check(convstep_to_float(&value, &bits, CONVSTEP_BF16, 1));
  return value;
}

static void finish(convstep_context *context, void *const *memory, size_t count) {
  for (size_t i = 0; i < count; i++)
    check(convstep_free(context, memory[i]));
  convstep_context_destroy(context);
}

#endif
