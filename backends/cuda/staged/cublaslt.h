/* Batched fp16 matrix products by cuBLASLt, which is loaded at run time and not needed to build. */
#ifndef CS_STAGED_CUBLASLT_H
#define CS_STAGED_CUBLASLT_H

#include "../device.h"

typedef struct cs_cublaslt cs_cublaslt;

/* For the current device. Leaves `*library` null if the machine has no cuBLASLt that works. */
convstep_status cs_cublaslt_open(cs_cublaslt **library);

/* Null is fine. Waits for the device. */
void cs_cublaslt_close(cs_cublaslt *library);

/* Row-major. Strides count elements, and they and the address are multiples of 128 bytes. */
typedef struct cs_matrices {
  uint16_t *data;
  int64_t row_stride, batch_stride;
} cs_matrices;

/* product = scale * left * right^T, with sums in fp32. */
typedef struct cs_gemm {
  int batch, rows, columns, depth;
  float scale;
  cs_matrices left, right, product;
} cs_gemm;

convstep_status cs_cublaslt_multiply(const cs_cublaslt *lt, const cs_gemm *g, cudaStream_t stream);

#endif
