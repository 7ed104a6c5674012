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

convstep_tensor convstep_channels_last(void *data, convstep_dtype dtype, int32_t rank, const int64_t *shape) {
  convstep_tensor view = convstep_dense(data, dtype, rank, shape);
  if (view.rank < 2 || view.rank > CONVSTEP_MAX_RANK)
    return view;
  for (int i = 2; i < view.rank; i++)
    view.strides[i] = (int64_t)((uint64_t)view.strides[i] * (uint64_t)view.shape[1]);
  view.strides[1] = 1;
  return view;
}

convstep_tensor convstep_slice(convstep_tensor view, int32_t dimension, int64_t first, int64_t count) {
  if (!cs_is_given(&view))
    return view;
  const bool exists = dimension >= 0 && dimension < cs_min(view.rank, CONVSTEP_MAX_RANK);
  if (!exists || first < 0 || count < 0 || first > view.shape[dimension] ||
      count > view.shape[dimension] - first) {
    view.shape[exists ? dimension : 0] = -1;
    return view;
  }
  /* On integers, because a view that is only planned with may point to null. */
  const uint64_t offset = (uint64_t)first * (uint64_t)view.strides[dimension];
  view.data = (void *)((uintptr_t)view.data + offset * (uint64_t)cs_element_bytes(view.dtype));
  view.shape[dimension] = count;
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
