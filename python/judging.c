/* The verdict, for cross_check. */
#include "reader.h"

#include "../verdict/verdict.h"

/* So that Ctrl-C ends a long run of the reference. */
static bool is_interrupted(void) {
  const PyGILState_STATE state = PyGILState_Ensure();
  const bool interrupted = PyErr_CheckSignals() != 0;
  PyGILState_Release(state);
  return interrupted;
}

PyObject *open_oracle(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  const cs_oracle oracle = (cs_oracle)take_integer(&r);
  const int threads = (int)take_integer(&r);
  convstep_context *context = NULL;
  if (r.failed)
    return NULL;
  const convstep_status status = cs_open_oracle(oracle, threads, is_interrupted, &context);
  return status == CONVSTEP_OK ? wrap_context(context) : raise_status(status);
}

PyObject *gate(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  const convstep_dtype dtype = take_operand(&r, "y").dtype;
  const convstep_math math = (convstep_math)take_integer(&r);
  return r.failed ? NULL : PyFloat_FromDouble(cs_gate_for(dtype, math)->error);
}

static cs_extent whole(const convstep_tensor *view, cs_window *window) {
  cs_extent extent = {view->dtype, view->rank, .window_count = view->rank > 0, .windows = window};
  *window = (cs_window){0};
  memcpy(extent.shape, view->shape, sizeof extent.shape);
  memcpy(window->count, view->shape, sizeof window->count);
  return extent;
}

#define INDEX(n) (long long)(n)[0], (long long)(n)[1], (long long)(n)[2], (long long)(n)[3], (long long)(n)[4]

static PyObject *tuple_of(const cs_faults *faults) {
  return Py_BuildValue("L(LLLLL)(LLLLL)(LLLLL)ff", (long long)faults->count, INDEX(faults->first),
                       INDEX(faults->last), INDEX(faults->index), faults->got, faults->want);
}

PyObject *judge(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  cs_expected want = {0};
  cs_window windows[2];
  want.operation = (convstep_operation)take_integer(&r);
  want.math = (convstep_math)take_integer(&r);
  want.is_tf32 = take_integer(&r);
  const convstep_tensor y = take_operand(&r, "y"), carry = take_operand(&r, "carry");
  const float *values = take_operand(&r, "values").data;
  want.values = take_operand(&r, "wanted_values").data;
  want.slack = take_operand(&r, "slack").data;
  want.carry_bits = take_operand(&r, "wanted_carry").data;
  if (r.failed)
    return NULL;
  want.y = whole(&y, &windows[0]);
  want.carry = whole(&carry, &windows[1]);

  PyThreadState *state = PyEval_SaveThread();
  const cs_verdict v = cs_judge(&want, values, carry.data);
  PyEval_RestoreThread(state);
  char text[CS_EXPLANATION_BYTES];
  return Py_BuildValue("NddsNN", PyBool_FromLong(v.ok), v.error, v.gate, cs_explain(&v, &want, text),
                       tuple_of(&v.y), tuple_of(&v.carry));
}
