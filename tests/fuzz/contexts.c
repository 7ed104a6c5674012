/* libFuzzer on the entry points that are no step: contexts, their lists and memory, and conversions. */
#include <stdlib.h>
#include <string.h>

#include "choices.h"
#include "internal.h"
#include "trial.h"

static bool succeeds(convstep_status status) {
  if (status != CONVSTEP_OK && !*convstep_last_error())
    fail("status %d came without a message", status);
  (void)cs_fail(CONVSTEP_OK, "%s", "");
  return status == CONVSTEP_OK;
}

/* A struct as an older, a newer or a careless caller has it, in exactly the memory that it claims. */
static void *resized(choices *c, const void *ours, size_t size) {
  const size_t claimed = rarely(c) ? (size_t)pick(c, 256) : size, bytes = (size_t)cs_max((int64_t)claimed, 8);
  char *theirs = allocate(bytes - 1, 1);
  theirs[bytes - 1] = (char)rarely(c);
  memcpy(theirs, ours, bytes < size ? bytes : size);
  memcpy(theirs, &claimed, sizeof claimed);
  return theirs;
}

#define OR_NULL(pointer) (rarely(c) ? NULL : (pointer))

static void ask(choices *c, const convstep_context *context) {
  void *info = resized(c, &(convstep_context_info){0}, sizeof(convstep_context_info));
  void *kernel = resized(c, &(convstep_kernel_info){0}, sizeof(convstep_kernel_info));
  (void)succeeds(convstep_context_describe(context, OR_NULL(info)));
  (void)succeeds(convstep_kernel_at(context, (int32_t)number(c, 0, 20), OR_NULL(kernel)));
  (void)succeeds(convstep_synchronize(context, NULL));
  free(info);
  free(kernel);
}

static void convert(choices *c, const convstep_context *context) {
  enum { MOST = 16 };
  const convstep_dtype dtype = (convstep_dtype)number(c, CONVSTEP_BF16, CONVSTEP_F32);
  const size_t count = (size_t)pick(c, MOST + 1), bytes = count * (size_t)cs_element_bytes(dtype);
  float values[MOST];
  for (size_t i = 0; i < sizeof values; i++)
    ((uint8_t *)values)[i] = (uint8_t)pick(c, 256);
  void *memory = NULL;
  if (!succeeds(convstep_alloc(context, rarely(c) ? SIZE_MAX - count : bytes, OR_NULL(&memory))))
    return;
  (void)succeeds(convstep_from_float(OR_NULL(memory), dtype, OR_NULL(values), count));
  (void)succeeds(convstep_to_float(OR_NULL(values), OR_NULL(memory), dtype, count));
  (void)succeeds(convstep_copy(context, OR_NULL(values), OR_NULL(memory), bytes));
  must(convstep_free(context, memory));
}

static void describe_views(choices *c) {
  int64_t shape[CONVSTEP_MAX_RANK];
  for (int i = 0; i < CONVSTEP_MAX_RANK; i++)
    shape[i] = number(c, 0, 9);
  const int32_t rank = (int32_t)number(c, 0, 6);
  const convstep_tensor whole =
      (pick(c, 2) ? convstep_channels_last : convstep_dense)(NULL, CONVSTEP_BF16, rank, OR_NULL(shape));
  const int32_t dimension = (int32_t)number(c, 0, 5);
  const int64_t first = number(c, 0, 9), count = number(c, 0, 9);
  const convstep_tensor view = convstep_slice(whole, dimension, first, count);
  if (view.rank != rank && view.rank != 0)
    fail("rank %d became %d", rank, view.rank);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  choices input = {data, data + size}, *c = &input;
  char *name = strndup((const char *)data + size / 2, size - size / 2);
  convstep_context_options options = {0};
  /* The reference is the usual choice, since reading the CPU's topology takes a millisecond. */
  options.backend = rarely(c) ? (convstep_backend)number(c, 0, 4) : CONVSTEP_BACKEND_REFERENCE;
  options.device = (int32_t)number(c, 0, 1);
  options.threads = (int32_t)number(c, 0, 4);
  options.kernel = (const char *[]){NULL, name, "reference", "baseline"}[pick(c, 4)];
  void *theirs = resized(c, &options, sizeof options);
  convstep_context *context = NULL;
  if (succeeds(convstep_context_create(OR_NULL(theirs), OR_NULL(&context))) != (context != NULL))
    fail("the status and the context disagree");
  ask(c, context);
  convert(c, context);
  describe_views(c);
  convstep_context_destroy(context);
  free(theirs);
  free(name);
  return 0;
}
