/* convstep._native: the C API, with PyTorch's tensors for views. convstep/_native.pyi has the signatures. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dlpack/dlpack.h>

#include "convstep.h"

static PyTypeObject *tensor_type;
static const DLPackExchangeAPI *exchange;

/* The arguments of a call, which are taken in order. After a failure nothing more is read. */
typedef struct {
  PyObject *const *next, *const *end;
  bool failed;
  const char *first_tensor;
  DLDevice device;
} reader;

static PyObject *take(reader *r) {
  if (!r->failed && r->next == r->end) {
    PyErr_SetString(PyExc_TypeError, "too few arguments");
    r->failed = true;
  }
  return r->failed ? NULL : *r->next++;
}

static int64_t take_integer(reader *r) {
  PyObject *object = take(r);
  const int64_t value = object ? PyLong_AsLongLong(object) : 0;
  r->failed = r->failed || (value == -1 && PyErr_Occurred());
  return value;
}

static convstep_activation take_activation(reader *r) {
  return take_integer(r) ? CONVSTEP_ACTIVATION_SILU : CONVSTEP_ACTIVATION_NONE;
}

static void *take_stream(reader *r) {
  PyObject *object = take(r);
  void *stream = object ? PyLong_AsVoidPtr(object) : NULL;
  r->failed = r->failed || (!stream && PyErr_Occurred());
  return stream;
}

static convstep_context *take_context(reader *r) {
  PyObject *object = take(r);
  convstep_context *context = object ? PyCapsule_GetPointer(object, "convstep_context") : NULL;
  r->failed = !context;
  return context;
}

static convstep_dtype dtype_of(DLDataType type) {
  if (type.bits == 16)
    return type.code == kDLBfloat ? CONVSTEP_BF16 : type.code == kDLFloat ? CONVSTEP_F16 : 0;
  return type.bits != 32 ? 0 : type.code == kDLFloat ? CONVSTEP_F32 : type.code == kDLInt ? CONVSTEP_I32 : 0;
}

/* `format` takes the argument's name and then one of its attributes. */
static void refuse(PyObject *kind, const char *format, const char *name, PyObject *object,
                   const char *attribute) {
  PyErr_Clear();
  PyObject *value = PyObject_GetAttrString(object, attribute);
  if (value)
    PyErr_Format(kind, format, name, value);
  Py_XDECREF(value);
}

static bool read_view(reader *r, const char *name, PyObject *object, const DLTensor *tensor,
                      convstep_tensor *view) {
  if (!r->first_tensor) {
    r->first_tensor = name;
    r->device = tensor->device;
  }
  if (tensor->device.device_type != r->device.device_type ||
      tensor->device.device_id != r->device.device_id) {
    refuse(PyExc_ValueError, "%s is on %S, expected the device of x", name, object, "device");
  } else if (tensor->ndim < 1 || tensor->ndim > CONVSTEP_MAX_RANK) {
    refuse(PyExc_ValueError, "%s has %S dimensions, which no argument has", name, object, "ndim");
  } else {
    *view = convstep_dense((char *)tensor->data + tensor->byte_offset, dtype_of(tensor->dtype), tensor->ndim,
                           tensor->shape);
    if (tensor->strides)
      memcpy(view->strides, tensor->strides, (size_t)tensor->ndim * sizeof(int64_t));
    return true;
  }
  return false;
}

/* None is a tensor left out. The caller's own reference keeps the memory alive. */
static convstep_tensor take_tensor(reader *r, const char *name) {
  convstep_tensor view = {0};
  PyObject *object = take(r);
  if (!object || object == Py_None)
    return view;
  DLTensor tensor;
  r->failed = true;
  if (!PyObject_TypeCheck(object, tensor_type))
    refuse(PyExc_TypeError, "%s is a %S, expected a torch.Tensor", name, (PyObject *)Py_TYPE(object),
           "__name__");
  else if (exchange->dltensor_from_py_object_no_sync(object, &tensor) != 0)
    refuse(PyExc_ValueError, "%s, on %S, is no dense tensor in memory", name, object, "device");
  else
    r->failed = !read_view(r, name, object, &tensor, &view);
  return view;
}

/* The same for an operand, which must be of a type that the library knows. */
static convstep_tensor take_operand(reader *r, const char *name) {
  const convstep_tensor view = take_tensor(r, name);
  if (!r->failed && view.rank && !view.dtype) {
    refuse(PyExc_TypeError, "%s is %S; data may be bfloat16, float16 or float32, and indices int32", name,
           r->next[-1], "dtype");
    r->failed = true;
  }
  return view;
}

static PyObject *raise(convstep_status status) {
  PyObject *kind = status == CONVSTEP_ERROR_DTYPE         ? PyExc_TypeError
                   : status <= CONVSTEP_ERROR_OVERLAP     ? PyExc_ValueError
                   : status == CONVSTEP_ERROR_UNSUPPORTED ? PyExc_NotImplementedError
                   : status == CONVSTEP_ERROR_MEMORY      ? PyExc_MemoryError
                                                          : PyExc_RuntimeError;
  PyErr_SetString(kind, convstep_last_error());
  return NULL;
}

static PyObject *finish(convstep_status status) {
  return status == CONVSTEP_OK ? Py_NewRef(Py_None) : raise(status);
}

/* A CUDA step only queues work, in less time than it could take to get the GIL back. */
static PyThreadState *leave_python(const reader *r) {
  return r->device.device_type == kDLCPU ? PyEval_SaveThread() : NULL;
}

static void return_to_python(PyThreadState *state) {
  if (state)
    PyEval_RestoreThread(state);
}

/* Calls the next argument for a tensor of `bytes` bytes, and returns that. */
static PyObject *allocate(reader *r, size_t bytes, void **memory) {
  PyObject *allocator = take(r),
           *tensor = allocator ? PyObject_CallFunction(allocator, "n", (Py_ssize_t)bytes) : NULL;
  reader result = {&tensor, &tensor + 1, !tensor};
  *memory = take_tensor(&result, "workspace").data;
  if (result.failed)
    Py_CLEAR(tensor);
  return tensor;
}

/* ---- Contexts ---- */

static void destroy_context(PyObject *capsule) {
  convstep_context_destroy(PyCapsule_GetPointer(capsule, "convstep_context"));
}

static PyObject *open_context(PyObject *module, PyObject *arguments) {
  convstep_context_options options = {.struct_size = sizeof options, .trust_pointers = true};
  convstep_context *context = NULL;
  if (!PyArg_ParseTuple(arguments, "iiiz", &options.backend, &options.device, &options.threads,
                        &options.kernel))
    return NULL;
  const convstep_status status = convstep_context_create(&options, &context);
  if (status != CONVSTEP_OK)
    return raise(status);
  PyObject *capsule = PyCapsule_New(context, "convstep_context", destroy_context);
  if (!capsule)
    convstep_context_destroy(context);
  return capsule;
}

static PyObject *kernel_at(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  const convstep_context *context = take_context(&r);
  const int32_t index = (int32_t)take_integer(&r);
  convstep_kernel_info k = {.struct_size = sizeof k};
  if (r.failed)
    return NULL;
  const convstep_status status = convstep_kernel_at(context, index, &k);
  return status != CONVSTEP_OK || !k.name
             ? finish(status)
             : Py_BuildValue("siNz", k.name, k.operation, PyBool_FromLong(k.is_variant), k.unavailable);
}

/* ---- Operations ---- */

static PyObject *pack(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  const convstep_context *context = take_context(&r);
  convstep_conv3d_pack_args a = {.struct_size = sizeof a};
  convstep_packed_weight packed;
  a.stream = take_stream(&r);
  a.weight = take_operand(&r, "weight");
  a.math = (convstep_math)take_integer(&r);
  if (r.failed)
    return NULL;
  convstep_status status = convstep_conv3d_pack_size(context, &a, &a.buffer_bytes);
  PyObject *buffer = status == CONVSTEP_OK ? allocate(&r, a.buffer_bytes, &a.buffer) : raise(status);
  if (!buffer)
    return NULL;
  PyThreadState *state = leave_python(&r);
  status = convstep_conv3d_pack(context, &a, &packed);
  return_to_python(state);
  PyObject *result = status == CONVSTEP_OK ? Py_BuildValue("Oy#", buffer, &packed, (Py_ssize_t)sizeof packed)
                                           : raise(status);
  Py_DECREF(buffer);
  return result;
}

static PyObject *conv3d(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  const convstep_context *context = take_context(&r);
  convstep_conv3d_args a = {.struct_size = sizeof a, .has_column_padding = true};
  convstep_packed_weight packed;
  a.stream = take_stream(&r);
  a.x = take_operand(&r, "x");
  a.cache = take_operand(&r, "cache");
  PyObject *record = take(&r);
  if (record && PyBytes_Check(record) && PyBytes_Size(record) == sizeof packed)
    a.packed_weight = memcpy(&packed, PyBytes_AsString(record), sizeof packed);
  a.weight = a.packed_weight ? take_tensor(&r, "weight") : take_operand(&r, "weight");
  a.bias = take_operand(&r, "bias");
  a.residual = take_operand(&r, "residual");
  a.y = take_operand(&r, "y");
  a.cache_out = take_operand(&r, "cache_out");
  a.history = (convstep_fill)take_integer(&r);
  a.padding = (convstep_fill)take_integer(&r);
  a.column_padding = (convstep_fill)take_integer(&r);
  a.math = (convstep_math)take_integer(&r);
  if (r.failed)
    return NULL;
  if (a.packed_weight)
    a.weight = (convstep_tensor){0}; /* only its device had to be checked */

  convstep_plan plan = {.struct_size = sizeof plan};
  convstep_status status = convstep_conv3d_plan(context, &a, &plan);
  a.workspace_bytes = plan.workspace_bytes;
  PyObject *workspace = status != CONVSTEP_OK ? raise(status)
                        : a.workspace_bytes   ? allocate(&r, a.workspace_bytes, &a.workspace)
                                              : Py_NewRef(Py_None);
  if (!workspace)
    return NULL;
  PyThreadState *state = leave_python(&r);
  status = convstep_conv3d_step(context, &a);
  return_to_python(state);
  Py_DECREF(workspace);
  return finish(status);
}

/* Each convention of conv1d has a function of its own. They all start with the same arguments. */
static const convstep_context *take_conv1d(reader *r, convstep_conv1d_args *a) {
  const convstep_context *context = take_context(r);
  a->stream = take_stream(r);
  a->x = take_operand(r, "x");
  a->state = a->state_out = take_operand(r, "state");
  a->weight = take_operand(r, "weight");
  a->bias = take_operand(r, "bias");
  a->y = take_operand(r, "y");
  return context;
}

static PyObject *run_conv1d(const reader *r, const convstep_context *context, const convstep_conv1d_args *a) {
  if (r->failed)
    return NULL;
  PyThreadState *state = leave_python(r);
  const convstep_status status = convstep_conv1d_step(context, a);
  return_to_python(state);
  return finish(status);
}

static PyObject *conv1d_decode_step(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  convstep_conv1d_args a = {.struct_size = sizeof a};
  const convstep_context *context = take_conv1d(&r, &a);
  a.state_out = take_operand(&r, "state_out");
  return run_conv1d(&r, context, &a);
}

static PyObject *conv1d_update(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  convstep_conv1d_args a = {.struct_size = sizeof a};
  const convstep_context *context = take_conv1d(&r, &a);
  a.activation = take_activation(&r);
  a.slots = take_operand(&r, "slots");
  a.ring_positions = take_operand(&r, "ring_positions");
  return run_conv1d(&r, context, &a);
}

static PyObject *vllm_conv1d_update(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  convstep_conv1d_args a = {.struct_size = sizeof a,
                            .window = CONVSTEP_WINDOW_FIRST,
                            .padding_output = CONVSTEP_PADDING_OUTPUT_KEEP,
                            .has_null_slot = true};
  const convstep_context *context = take_conv1d(&r, &a);
  a.activation = take_activation(&r);
  a.slots = take_operand(&r, "slots");
  a.accepted_tokens = take_operand(&r, "accepted_tokens");
  a.token_offsets = take_operand(&r, "token_offsets");
  a.read_choice = take_operand(&r, "read_choice");
  a.write_choice = take_operand(&r, "write_choice");
  a.null_slot = take_integer(&r);
  return run_conv1d(&r, context, &a);
}

static PyObject *norm_silu(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  const convstep_context *context = take_context(&r);
  convstep_norm_silu_args a = {.struct_size = sizeof a};
  a.stream = take_stream(&r);
  a.x = take_operand(&r, "x");
  a.gamma = take_operand(&r, "gamma");
  a.y = take_operand(&r, "y");
  a.activation = take_activation(&r);
  if (r.failed)
    return NULL;
  PyThreadState *state = leave_python(&r);
  const convstep_status status = convstep_norm_silu(context, &a);
  return_to_python(state);
  return finish(status);
}

/* ---- The module ---- */

static bool find_torch(void) {
  PyObject *torch = PyImport_ImportModule("torch"),
           *type = torch ? PyObject_GetAttrString(torch, "Tensor") : NULL;
  PyObject *capsule = type ? PyObject_GetAttrString(type, "__dlpack_c_exchange_api__") : NULL;
  exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  tensor_type = (PyTypeObject *)type;
  if (type && !exchange)
    PyErr_SetString(PyExc_ImportError, "convstep needs PyTorch 2.11 or later");
  Py_XDECREF(capsule);
  Py_XDECREF(torch);
  return exchange;
}

#define FAST(function)                                                                                       \
  { #function, (PyCFunction)(void (*)(void))(function), METH_FASTCALL }

PyMODINIT_FUNC PyInit__native(void) {
  static PyMethodDef methods[] = {{"open_context", open_context, METH_VARARGS},
                                  FAST(kernel_at),
                                  FAST(pack),
                                  FAST(conv3d),
                                  FAST(conv1d_decode_step),
                                  FAST(conv1d_update),
                                  FAST(vllm_conv1d_update),
                                  FAST(norm_silu),
                                  {0}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "convstep._native", NULL, -1, methods};
  PyObject *module = find_torch() ? PyModule_Create(&definition) : NULL;
  if (module && PyModule_AddStringConstant(module, "version", convstep_version()) < 0)
    Py_CLEAR(module);
  return module;
}
