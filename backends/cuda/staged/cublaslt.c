#include "cublaslt.h"

#include <dlfcn.h>
#include <library_types.h>
#include <stdlib.h>

/* ---- The part of cublasLt.h that is used here, which is the same in versions 12 and 13 ---- */

enum { SUCCESS = 0, TRANSPOSED = 1, COMPUTE_32F = 68 };
enum { OPERATION_TRANSA = 3, LAYOUT_BATCH_COUNT = 5, LAYOUT_BATCH_STRIDE = 6 };
enum { PREFERENCE_REDUCTION_SCHEMES = 3, PREFERENCE_MIN_ALIGNMENT_A = 5, PREFERENCE_MIN_ALIGNMENT_D = 8 };

/* Descriptors can live on the stack, so a step allocates nothing. This is twice the size of the largest. */
typedef struct {
  uint64_t opaque[64];
} descriptor;

typedef struct {
  uint64_t algorithm[8];
  size_t workspace_bytes;
  int status;
  float waves;
  int reserved[4];
} heuristic;

typedef int setter(descriptor *of, int attribute, const void *value, size_t bytes);

struct cs_cublaslt {
  void *handle;
  int (*create)(void **handle);
  int (*destroy)(void *handle);
  const char *(*status_string)(int status);
  int (*init_operation)(descriptor *operation, size_t bytes, int compute_type, cudaDataType scale_type);
  int (*init_layout)(descriptor *layout, size_t bytes, cudaDataType type, uint64_t rows, uint64_t columns,
                     int64_t leading_dimension);
  int (*init_preference)(descriptor *preference, size_t bytes);
  setter *set_operation, *set_layout, *set_preference;
  int (*choose)(void *handle, descriptor *operation, descriptor *a, descriptor *b, descriptor *c,
                descriptor *d, descriptor *preference, int wanted, heuristic *results, int *found);
  int (*multiply)(void *handle, descriptor *operation, const void *alpha, const void *a, descriptor *a_layout,
                  const void *b, descriptor *b_layout, const void *beta, const void *c, descriptor *c_layout,
                  void *d, descriptor *d_layout, const void *algorithm, void *workspace,
                  size_t workspace_bytes, cudaStream_t stream);
};

/* ---- Loading ---- */

static bool bind(cs_cublaslt *lt, void *object) {
#define FIND(field, name) (lt->field = (__typeof__(lt->field))dlsym(object, "cublasLt" name))
  return FIND(create, "Create") && FIND(destroy, "Destroy") && FIND(status_string, "GetStatusString") &&
         FIND(init_operation, "MatmulDescInit_internal") && FIND(set_operation, "MatmulDescSetAttribute") &&
         FIND(init_layout, "MatrixLayoutInit_internal") && FIND(set_layout, "MatrixLayoutSetAttribute") &&
         FIND(init_preference, "MatmulPreferenceInit_internal") &&
         FIND(set_preference, "MatmulPreferenceSetAttribute") && FIND(choose, "MatmulAlgoGetHeuristic") &&
         FIND(multiply, "Matmul");
#undef FIND
}

/* A copy that the process has already comes first, such as PyTorch's. None is ever unloaded: a captured graph
 * may outlive the context, and still needs the kernels. */
static bool load(cs_cublaslt *lt) {
  static const char *const names[] = {"libcublasLt.so.13", "libcublasLt.so.12"};
  for (int i = 0; i < 2 * CS_COUNT(names); i++) {
    void *object = dlopen(names[i % CS_COUNT(names)], RTLD_LAZY | (i < CS_COUNT(names) ? RTLD_NOLOAD : 0));
    if (object && bind(lt, object) && lt->create(&lt->handle) == SUCCESS)
      return true;
  }
  return false;
}

convstep_status cs_cublaslt_open(cs_cublaslt **library) {
  cs_cublaslt *lt = malloc(sizeof *lt);
  if (!lt)
    return cs_fail(CONVSTEP_ERROR_MEMORY, "no memory for a context");
  /* A context may be made while a stream is captured, and whatever cuBLASLt does here is no part of that. */
  enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  (void)cudaThreadExchangeStreamCaptureMode(&mode);
  const bool loaded = load(lt);
  (void)cudaThreadExchangeStreamCaptureMode(&mode);
  *library = loaded ? lt : NULL;
  if (!loaded)
    free(lt);
  return CONVSTEP_OK;
}

void cs_cublaslt_close(cs_cublaslt *library) {
  if (library)
    (void)library->destroy(library->handle);
  free(library);
}

/* ---- Multiplying ---- */

static convstep_status check(const cs_cublaslt *lt, int status) {
  return status == SUCCESS ? CONVSTEP_OK
                           : cs_fail(CONVSTEP_ERROR_DEVICE, "cuBLASLt failed: %s", lt->status_string(status));
}

/* cuBLASLt is column-major, so it sees each matrix transposed. */
static convstep_status describe(const cs_cublaslt *lt, const cs_matrices *m, int batch, int rows, int columns,
                                descriptor *layout) {
  CS_TRY(check(lt, lt->init_layout(layout, sizeof *layout, CUDA_R_16F, (uint64_t)columns, (uint64_t)rows,
                                   m->row_stride)));
  CS_TRY(check(lt, lt->set_layout(layout, LAYOUT_BATCH_COUNT, &batch, sizeof batch)));
  return check(lt, lt->set_layout(layout, LAYOUT_BATCH_STRIDE, &m->batch_stride, sizeof m->batch_stride));
}

convstep_status cs_cublaslt_multiply(const cs_cublaslt *lt, const cs_gemm *g, cudaStream_t stream) {
  /* Splitting K would take a workspace, or else add partial sums in fp16. */
  static const uint32_t transposed = TRANSPOSED, no_split = 0, alignment = 128;
  static const float zero = 0;
  descriptor operation, preference, left, right, product;
  CS_TRY(check(lt, lt->init_operation(&operation, sizeof operation, COMPUTE_32F, CUDA_R_32F)));
  CS_TRY(check(lt, lt->set_operation(&operation, OPERATION_TRANSA, &transposed, sizeof transposed)));
  CS_TRY(check(lt, lt->init_preference(&preference, sizeof preference)));
  CS_TRY(
      check(lt, lt->set_preference(&preference, PREFERENCE_REDUCTION_SCHEMES, &no_split, sizeof no_split)));
  for (int matrix = PREFERENCE_MIN_ALIGNMENT_A; matrix <= PREFERENCE_MIN_ALIGNMENT_D; matrix++)
    CS_TRY(check(lt, lt->set_preference(&preference, matrix, &alignment, sizeof alignment)));
  CS_TRY(describe(lt, &g->left, g->batch, g->rows, g->depth, &left));
  CS_TRY(describe(lt, &g->right, g->batch, g->columns, g->depth, &right));
  CS_TRY(describe(lt, &g->product, g->batch, g->rows, g->columns, &product));

  heuristic best;
  int found = 0;
  CS_TRY(check(lt, lt->choose(lt->handle, &operation, &right, &left, &product, &product, &preference, 1,
                              &best, &found)));
  if (!found)
    return cs_fail(CONVSTEP_ERROR_DEVICE, "cuBLASLt has no algorithm for a product of %d x %d x %d", g->rows,
                   g->columns, g->depth);
  return check(lt, lt->multiply(lt->handle, &operation, &g->scale, g->right.data, &right, g->left.data, &left,
                                &zero, g->product.data, &product, g->product.data, &product, best.algorithm,
                                NULL, 0, stream));
}
