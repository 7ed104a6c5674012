#include "check.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { LARGEST_STRUCT = 1 << 16, TEXT_BYTES = 128 };

static const char *const dtype_names[] = {
    [CONVSTEP_BF16] = "bf16", [CONVSTEP_F16] = "fp16",  [CONVSTEP_F32] = "fp32",
    [CONVSTEP_I32] = "int32", [CONVSTEP_I64] = "int64", [CONVSTEP_BOOL] = "bool"};

convstep_status cs_check_pointer(const char *name, const void *pointer) {
  return pointer ? CONVSTEP_OK : cs_fail(CONVSTEP_ERROR_ARGUMENT, "%s is null", name);
}

static convstep_status read_struct_size(const char *name, const void *theirs, size_t least, size_t *size) {
  CS_TRY(cs_check_pointer(name, theirs));
  memcpy(size, theirs, sizeof *size);
  if (*size < least || *size > LARGEST_STRUCT)
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "%s.struct_size is %zu, expected the sizeof of the struct", name,
                   *size);
  return CONVSTEP_OK;
}

convstep_status cs_read_struct(const char *name, const void *theirs, size_t least, void *ours, size_t size) {
  size_t their_size = 0;
  CS_TRY(read_struct_size(name, theirs, least, &their_size));
  for (size_t i = size; i < their_size; i++)
    if (((const char *)theirs)[i])
      return cs_fail(CONVSTEP_ERROR_ARGUMENT, "%s sets a field that convstep %s does not have", name,
                     CONVSTEP_VERSION);
  const size_t shared = their_size < size ? their_size : size;
  memcpy(ours, theirs, shared);
  memset((char *)ours + shared, 0, size - shared);
  return CONVSTEP_OK;
}

convstep_status cs_write_struct(const char *name, void *theirs, size_t least, const void *ours, size_t size) {
  size_t their_size = 0;
  CS_TRY(read_struct_size(name, theirs, least, &their_size));
  memcpy((char *)theirs + sizeof size, (const char *)ours + sizeof size,
         (their_size < size ? their_size : size) - sizeof size);
  return CONVSTEP_OK;
}

convstep_status cs_check_option(const char *name, int value, int count, const char *type) {
  if (value < 0 || value >= count)
    return cs_fail(CONVSTEP_ERROR_ARGUMENT, "%s is %d, which is no %s", name, value, type);
  return CONVSTEP_OK;
}

static const char *shape_text(char text[TEXT_BYTES], int rank, const int64_t *shape, bool wildcards) {
  int length = snprintf(text, TEXT_BYTES, "(");
  for (int i = 0; i < rank; i++) {
    const char *comma = i ? ", " : "";
    const size_t room = (size_t)(TEXT_BYTES - length);
    length += wildcards && shape[i] == CS_ANY ? snprintf(text + length, room, "%s*", comma)
                                              : snprintf(text + length, room, "%s%" PRId64, comma, shape[i]);
  }
  (void)snprintf(text + length, (size_t)(TEXT_BYTES - length), ")");
  return text;
}

static convstep_status refuse_size(const cs_operand *operand, const char *why) {
  const convstep_tensor *view = operand->view;
  char shape[TEXT_BYTES], strides[TEXT_BYTES];
  return cs_fail(CONVSTEP_ERROR_SHAPE, "%s has shape %s and strides %s: %s", operand->name,
                 shape_text(shape, view->rank, view->shape, false),
                 shape_text(strides, view->rank, view->strides, false), why);
}

static convstep_status measure(cs_operand *operand) {
  const convstep_tensor *view = operand->view;
  bool empty = false;
  for (int i = 0; i < view->rank; i++) {
    if (view->shape[i] < 0 || view->shape[i] > CONVSTEP_MAX_SIZE)
      return refuse_size(operand, "each size must lie between 0 and 2^30");
    empty = empty || view->shape[i] == 0;
  }
  int64_t elements = 1, below = 0, above = 0;
  for (int i = 0; i < view->rank; i++) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(elements, cs_max(view->shape[i], 1), &elements) ||
        elements > CONVSTEP_MAX_ELEMENTS)
      return refuse_size(operand, "that is more than 2^40 elements");
    if (__builtin_mul_overflow(cs_stride(view, i), view->shape[i] - 1, &reach) ||
        reach > CONVSTEP_MAX_ELEMENTS - below - above || reach < below + above - CONVSTEP_MAX_ELEMENTS)
      return refuse_size(operand, "that spans more than 2^40 elements");
    below += cs_max(-reach, 0);
    above += cs_max(reach, 0);
  }
  if (empty)
    return CONVSTEP_OK;
  bool repeats = elements > below + above + 1;
  for (int i = 0; i < view->rank; i++)
    repeats = repeats || (view->shape[i] > 1 && view->strides[i] == 0);
  if (repeats && operand->role & CS_OUTPUT)
    return cs_fail(CONVSTEP_ERROR_OVERLAP, "%s is an output, but its strides make elements share memory",
                   operand->name);
  const uintptr_t bytes = (uintptr_t)cs_dtype_bytes(view->dtype);
  operand->first = (uintptr_t)view->data - (uintptr_t)below * bytes;
  operand->end = (uintptr_t)view->data + (uintptr_t)(above + 1) * bytes;
  return CONVSTEP_OK;
}

convstep_status cs_check_views(cs_operand *operands, int count) {
  for (cs_operand *operand = operands; operand < operands + count; operand++) {
    const convstep_tensor *view = operand->view;
    if (!cs_is_given(view)) {
      if (operand->role & CS_OPTIONAL)
        continue;
      return cs_fail(CONVSTEP_ERROR_ARGUMENT, "%s is missing", operand->name);
    }
    if (view->rank < 0 || view->rank > CONVSTEP_MAX_RANK)
      return cs_fail(CONVSTEP_ERROR_SHAPE, "%s has rank %d, expected at most %d", operand->name, view->rank,
                     CONVSTEP_MAX_RANK);
    if (view->dtype < CONVSTEP_BF16 || view->dtype > CONVSTEP_BOOL)
      return cs_fail(CONVSTEP_ERROR_DTYPE, "%s has dtype %d, which is no convstep_dtype", operand->name,
                     (int)view->dtype);
    CS_TRY(measure(operand));
  }
  return CONVSTEP_OK;
}

unsigned cs_output_types(const convstep_context *context, convstep_dtype x) {
  return CS_DTYPE(x) | (context->backend->id == CONVSTEP_BACKEND_REFERENCE ? CS_DTYPE(CONVSTEP_F32) : 0);
}

static convstep_status refuse_dtype(const char *name, convstep_dtype given, unsigned dtypes) {
  char expected[TEXT_BYTES] = "";
  int length = 0;
  for (int dtype = CONVSTEP_BF16; dtype <= CONVSTEP_BOOL; dtype++)
    if (dtypes & CS_DTYPE(dtype))
      length += snprintf(expected + length, (size_t)(TEXT_BYTES - length), "%s%s", length ? " or " : "",
                         dtype_names[dtype]);
  return cs_fail(CONVSTEP_ERROR_DTYPE, "%s is %s, expected %s", name, dtype_names[given], expected);
}

convstep_status cs_expect(const char *name, const convstep_tensor *view, unsigned dtypes, const char *meaning,
                          int rank, const int64_t *shape) {
  if (!cs_is_given(view))
    return CONVSTEP_OK;
  if (!(dtypes & CS_DTYPE(view->dtype)))
    return refuse_dtype(name, view->dtype, dtypes);
  bool fits = view->rank == rank, known = false;
  for (int i = 0; i < rank; i++) {
    fits = fits && (shape[i] == CS_ANY || shape[i] == view->shape[i]);
    known = known || shape[i] != CS_ANY;
  }
  if (fits)
    return CONVSTEP_OK;
  char given[TEXT_BYTES], expected[TEXT_BYTES];
  return cs_fail(CONVSTEP_ERROR_SHAPE, "%s has shape %s, expected %s%s%s", name,
                 shape_text(given, view->rank, view->shape, false), meaning, known ? " = " : "",
                 known ? shape_text(expected, rank, shape, true) : "");
}

convstep_status cs_check_channels(const char *name, int64_t channels) {
  if (channels < 1 || channels > CONVSTEP_MAX_CHANNELS)
    return cs_fail(CONVSTEP_ERROR_SHAPE, "%s has %" PRId64 " channels, expected 1 to %d", name, channels,
                   CONVSTEP_MAX_CHANNELS);
  return CONVSTEP_OK;
}

cs_volume cs_volume_of(const convstep_tensor *view) {
  /* Kernels take null for absent, but a plan may be asked for before a tensor is allocated. */
  static _Alignas(16) uint16_t stand_in;
  void *data = !cs_is_given(view) ? NULL : view->data ? view->data : &stand_in;
  return (cs_volume){data,
                     cs_stride(view, 0),
                     cs_stride(view, 1),
                     cs_stride(view, 2),
                     cs_stride(view, 3),
                     cs_stride(view, 4)};
}
