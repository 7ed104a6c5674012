/* Small helpers for host and device code alike. */
#ifndef CS_COMMON_H
#define CS_COMMON_H

#include "convstep.h"

#ifdef __CUDACC__
#define CS_INLINE __host__ __device__ __forceinline__
#else
#define CS_INLINE static inline
#endif

#define CS_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

/* Returns a failed call's status from the calling function. */
#define CS_TRY(call)                                                                                         \
  do {                                                                                                       \
    const convstep_status cs_tried = (call);                                                                 \
    if (cs_tried != CONVSTEP_OK)                                                                             \
      return cs_tried;                                                                                       \
  } while (0)

CS_INLINE int64_t cs_min(int64_t a, int64_t b) { return a < b ? a : b; }
CS_INLINE int64_t cs_max(int64_t a, int64_t b) { return a > b ? a : b; }
CS_INLINE int64_t cs_clamp(int64_t value, int64_t low, int64_t high) {
  return cs_min(cs_max(value, low), high);
}
CS_INLINE int64_t cs_ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
CS_INLINE int64_t cs_round_up(int64_t value, int64_t step) { return cs_ceil_div(value, step) * step; }
CS_INLINE bool cs_is_aligned(const void *pointer, size_t bytes) { return (uintptr_t)pointer % bytes == 0; }

/* Of data, which is all that kernels ask about, and of any type. */
CS_INLINE int cs_element_bytes(convstep_dtype dtype) { return dtype >= CONVSTEP_F32 ? 4 : 2; }
CS_INLINE int cs_dtype_bytes(convstep_dtype dtype) {
  return dtype == CONVSTEP_I64 ? 8 : dtype == CONVSTEP_BOOL ? 1 : cs_element_bytes(dtype);
}

/* The address `elements` further on. Null, for an operand that is left out, stays null. It counts in
 * integers, since a plan may be given any address, and a pointer must not pass the end of memory. */
CS_INLINE void *cs_skip(const void *data, convstep_dtype dtype, int64_t elements) {
  return data ? (void *)((uintptr_t)data + (uintptr_t)(elements * cs_element_bytes(dtype))) : NULL;
}

#endif
