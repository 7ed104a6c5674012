/* From the arguments of a Python call to those of the C API. */
#ifndef READER_H
#define READER_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlpack/dlpack.h>

#include "convstep.h"

/* A tensor that has been exported, which takes long enough not to do it twice. All is borrowed for one call.
 */
typedef struct seen_tensor {
  PyObject *object;
  DLTensor view;
} seen_tensor;
enum { SEEN_TENSORS = 2 };

/* The arguments of a call, which are taken in order. After a failure nothing more is read. */
typedef struct reader {
  PyObject *const *next, *const *end;
  bool failed;
  bool rehearses; /* the context was None: tensors are Outlines, and the call only checks them */
  PyObject *first_tensor;
  DLDevice device;
  const seen_tensor *seen; /* SEEN_TENSORS of them, or null */
} reader;

/* Once, before all else. */
bool find_torch(void);
extern PyTypeObject *tensor_type;
extern const DLPackExchangeAPI *exchange;

PyObject *take(reader *r);
int64_t take_integer(reader *r);
double take_real(reader *r);
convstep_activation take_activation(reader *r);
void *take_stream(reader *r);
const convstep_context *take_context(reader *r);

/* None is a tensor left out. The caller's own reference keeps the memory alive. */
convstep_tensor take_tensor(reader *r, const char *name);

/* The same for a tensor of a type that the library knows. */
convstep_tensor take_operand(reader *r, const char *name);

/* The same for one that convstep has just allocated, whose storage needs no checking. */
convstep_tensor take_new_output(reader *r, const char *name);

/* The memory of such a one, of any type. */
void *take_new_buffer(reader *r, const char *name);

/* Sets the exception for a failed call, and returns null. */
PyObject *raise_status(convstep_status status);

static inline PyObject *finish(convstep_status status) {
  return status == CONVSTEP_OK ? Py_NewRef(Py_None) : raise_status(status);
}

/* For a rehearsal, in which only the status counts. */
#define UNUSED_PLAN (&(convstep_plan){.struct_size = sizeof(convstep_plan)})

/* A CUDA step only queues work, in less time than it could take to get the GIL back. */
static inline PyThreadState *leave_python(const reader *r) {
  return r->device.device_type == kDLCPU ? PyEval_SaveThread() : NULL;
}

static inline void return_to_python(PyThreadState *state) {
  if (state)
    PyEval_RestoreThread(state);
}

/* Gives a capsule that owns the context, which take_context reads. */
PyObject *wrap_context(convstep_context *context);

typedef PyObject *fast_function(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

fast_function need_dispatcher, check_tensor;
fast_function open_oracle, gate, judge; /* in judging.c */

/* In conv1d.c. */
bool add_conv1d_flags(PyObject *module);
fast_function conv1d, conv1d_decode_step, try_update, try_decode_step;

#endif
