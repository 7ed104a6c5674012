/* From the arguments of a Python call to those of the C API. */
#ifndef READER_H
#define READER_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlpack/dlpack.h>

#include "convstep.h"

/* The arguments of a call, which are taken in order. After a failure nothing more is read. */
typedef struct reader {
  PyObject *const *next, *const *end;
  bool failed;
  bool rehearses; /* the context was None: tensors are Outlines, and the call only checks them */
  const char *first_tensor;
  DLDevice device;
} reader;

/* Once, before all else. */
bool find_torch(void);

PyObject *take(reader *r);
int64_t take_integer(reader *r);
double take_real(reader *r);
void *take_stream(reader *r);
const convstep_context *take_context(reader *r);

/* None is a tensor left out. The caller's own reference keeps the memory alive. */
convstep_tensor take_tensor(reader *r, const char *name);

/* The same for a tensor of a type that the library knows. */
convstep_tensor take_operand(reader *r, const char *name);

/* The same for one that convstep has just allocated, whose storage needs no checking. */
convstep_tensor take_new_output(reader *r, const char *name);

/* Sets the exception for a failed call, and returns null. */
PyObject *raise_status(convstep_status status);

/* Gives a capsule that owns the context, which take_context reads. */
PyObject *wrap_context(convstep_context *context);

typedef PyObject *fast_function(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

fast_function need_dispatcher, check_tensor;
fast_function open_oracle, gate, judge; /* in judging.c */

#endif
