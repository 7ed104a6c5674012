/* The CUDA conv1d kernel's parameters: the contract between its host and its device code. */
#ifndef CS_CUDA_CONV1D_H
#define CS_CUDA_CONV1D_H

#include "device.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { CS_MAX_INTERLEAVED_COLUMNS = 8, CS_CONV1D_THREADS = 128 };

typedef struct cs_conv1d_params {
  cs_conv1d conv;
  int width;       /* adjacent channels that a thread takes: 1, 2, 4 or 8 */
  int interleave;  /* L if a thread's state is one aligned run of width * L elements; 0: column by column */
  bool common;     /* cs_is_common_decode, with everything aligned and the weights in the data's type */
  bool prefetches; /* to L2, while the kernel before this one finishes */
  int period;      /* if not 0, a row is really several, of this many channels each: see fold_rows() */
  int row_shift;   /* a block's threads cover 2^row_shift * width channels, of one row or several */
  int threads;
} cs_conv1d_params;

cudaError_t cs_launch_conv1d(const cs_conv1d_params *params, cs_queue queue);

#ifdef __cplusplus
}
#endif
#endif
