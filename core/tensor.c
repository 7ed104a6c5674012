/* The public helpers for describing and filling tensors. */
#include "check.h"
#include "element.h"

convstep_tensor convstep_dense(void *data, convstep_dtype dtype, int32_t rank, const int64_t *shape) {
  convstep_tensor view = {.data = data, .dtype = dtype, .rank = shape ? rank : 0};
  uint64_t stride = 1; /* wraps only for shapes that the checks refuse */
  for (int64_t i = cs_clamp(view.rank, 0, CONVSTEP_MAX_RANK) - 1; shape && i >= 0; i--) {
    view.shape[i] = shape[i];
    view.strides[i] = (int64_t)stride;
    stride *= (uint64_t)shape[i];
  }
  return view;
}

static convstep_status check_conversion(const void *to, const void *from, convstep_dtype dtype,
                                        size_t count) {
  if (dtype < CONVSTEP_BF16 || dtype > CONVSTEP_F32)
    return cs_fail(CONVSTEP_ERROR_DTYPE, "dtype is %d, expected that of bf16, fp16 or fp32", (int)dtype);
  if (count == 0)
    return CONVSTEP_OK;
  CS_TRY(cs_check_pointer("to", to));
  return cs_check_pointer("from", from);
}

convstep_status convstep_from_float(void *to, convstep_dtype dtype, const float *from, size_t count) {
  CS_TRY(check_conversion(to, from, dtype, count));
  for (size_t i = 0; i < count; i++)
    cs_store(to, dtype, (int64_t)i, from[i]);
  return CONVSTEP_OK;
}

convstep_status convstep_to_float(float *to, const void *from, convstep_dtype dtype, size_t count) {
  CS_TRY(check_conversion(to, from, dtype, count));
  for (size_t i = 0; i < count; i++)
    to[i] = cs_load(from, dtype, (int64_t)i);
  return CONVSTEP_OK;
}
