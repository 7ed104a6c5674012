#include "reader.h"

#include "internal.h"

PyTypeObject *tensor_type;
const DLPackExchangeAPI *exchange;
static PyObject *default_dispatch, *storage_of, *storage_start;
static struct { PyObject *is_neg, *torch_dispatch; } names;

bool find_torch(void) {
  PyObject *torch = PyImport_ImportModule("torch"),
           *type = torch ? PyObject_GetAttrString(torch, "Tensor") : NULL;
  PyObject *capsule = type ? PyObject_GetAttrString(type, "__dlpack_c_exchange_api__") : NULL;
  exchange = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
  tensor_type = (PyTypeObject *)type;
  if (type && !exchange)
    PyErr_SetString(PyExc_ImportError, "convstep needs PyTorch 2.11 or later");
  PyObject *storage_type = exchange ? PyObject_GetAttrString(torch, "UntypedStorage") : NULL;
  storage_start = storage_type ? PyObject_GetAttrString(storage_type, "data_ptr") : NULL;
  Py_XDECREF(storage_type);
  Py_XDECREF(capsule);
  Py_XDECREF(torch);
  return storage_start && (storage_of = PyObject_GetAttrString(type, "untyped_storage")) &&
         (names.is_neg = PyUnicode_InternFromString("is_neg")) &&
         (names.torch_dispatch = PyUnicode_InternFromString("__torch_dispatch__")) &&
         (default_dispatch = PyObject_GetAttr(type, names.torch_dispatch));
}

PyObject *take(reader *r) {
  if (!r->failed && r->next == r->end) {
    PyErr_SetString(PyExc_TypeError, "too few arguments");
    r->failed = true;
  }
  return r->failed ? NULL : *r->next++;
}

int64_t take_integer(reader *r) {
  PyObject *object = take(r);
  const int64_t value = object ? PyLong_AsLongLong(object) : 0;
  r->failed = r->failed || (value == -1 && PyErr_Occurred());
  return value;
}

double take_real(reader *r) {
  PyObject *object = take(r);
  const double value = object ? PyFloat_AsDouble(object) : 0;
  r->failed = r->failed || (value == -1 && PyErr_Occurred());
  return value;
}

convstep_activation take_activation(reader *r) {
  return take_integer(r) ? CONVSTEP_ACTIVATION_SILU : CONVSTEP_ACTIVATION_NONE;
}

void *take_stream(reader *r) {
  PyObject *object = take(r);
  void *stream = object ? PyLong_AsVoidPtr(object) : NULL;
  r->failed = r->failed || (!stream && PyErr_Occurred());
  return stream;
}

PyObject *raise_status(convstep_status status) {
  PyObject *kind = status == CONVSTEP_ERROR_DTYPE         ? PyExc_TypeError
                   : status <= CONVSTEP_ERROR_OVERLAP     ? PyExc_ValueError
                   : status == CONVSTEP_ERROR_UNSUPPORTED ? PyExc_NotImplementedError
                   : status == CONVSTEP_ERROR_MEMORY      ? PyExc_MemoryError
                                                          : PyExc_RuntimeError;
  if (!PyErr_Occurred()) /* as it has if a signal interrupted the reference */
    PyErr_SetString(kind, convstep_last_error());
  return NULL;
}

/* ---- Contexts ---- */

/* A rehearsal needs a context to plan with, and must not open a device. These kernels accept everything. */
static const cs_kernel *const idle_kernels[] = {&(const cs_kernel){"idle", CONVSTEP_CONV3D},
                                                &(const cs_kernel){"idle", CONVSTEP_CONV1D},
                                                &(const cs_kernel){"idle", CONVSTEP_NORM_SILU},
                                                &(const cs_kernel){"idle", CONVSTEP_GROUP_NORM_SILU}, NULL};
static const cs_backend idle_backend = {CONVSTEP_BACKEND_CPU, "idle", idle_kernels};
static const convstep_context idle = {.backend = &idle_backend, .forced_variant = -1};

const convstep_context *take_context(reader *r) {
  PyObject *object = take(r);
  r->rehearses = object == Py_None;
  const convstep_context *context = r->rehearses ? &idle
                                    : object     ? PyCapsule_GetPointer(object, "convstep_context")
                                                 : NULL;
  r->failed = !context;
  return context;
}

static void destroy_context(PyObject *capsule) {
  convstep_context_destroy(PyCapsule_GetPointer(capsule, "convstep_context"));
}

PyObject *wrap_context(convstep_context *context) {
  PyObject *capsule = PyCapsule_New(context, "convstep_context", destroy_context);
  if (!capsule)
    convstep_context_destroy(context);
  return capsule;
}

/* ---- Tensors ---- */

static convstep_dtype dtype_of(DLDataType type) {
  if (type.bits == 16)
    return type.code == kDLBfloat ? CONVSTEP_BF16 : type.code == kDLFloat ? CONVSTEP_F16 : 0;
  if (type.bits == 32)
    return type.code == kDLFloat ? CONVSTEP_F32 : type.code == kDLInt ? CONVSTEP_I32 : 0;
  return type.code == kDLInt && type.bits == 64 ? CONVSTEP_I64 : type.code == kDLBool ? CONVSTEP_BOOL : 0;
}

/* `format` takes the argument's name and then one of its attributes. Returns false. */
static bool refuse(PyObject *kind, const char *format, const char *name, PyObject *object,
                   const char *attribute) {
  PyErr_Clear();
  PyObject *value = PyObject_GetAttrString(object, attribute);
  if (value)
    PyErr_Format(kind, format, name, value);
  Py_XDECREF(value);
  return false;
}

/* Sharded training frees or shrinks a storage and keeps the views of it, which DLPack exports all the same.
 */
static bool check_storage(const char *name, PyObject *object, const convstep_tensor *view,
                          size_t item_bytes) {
  size_t span = 1;
  for (int i = 0; i < view->rank; i++) {
    if (view->shape[i] == 0)
      return true;
    span += (size_t)((view->shape[i] - 1) * view->strides[i]);
  }
  PyObject *storage = PyObject_CallFunctionObjArgs(storage_of, object, NULL);
  PyObject *address = storage ? PyObject_CallFunctionObjArgs(storage_start, storage, NULL) : NULL;
  const size_t start = address ? PyLong_AsSize_t(address) : 0,
               bytes = start ? (size_t)PyObject_Size(storage) : 0;
  Py_XDECREF(address);
  Py_XDECREF(storage);
  const size_t needed = (uintptr_t)view->data - start + span * item_bytes;
  if (start && needed <= bytes && !PyErr_Occurred())
    return true;
  PyErr_Clear();
  PyErr_Format(
      PyExc_ValueError,
      "%s needs %zu bytes of storage and has %zu: that was freed or resized, or never held its values", name,
      start ? needed : span * item_bytes, bytes);
  return false;
}

static bool refuse_device(const char *name, PyObject *object) {
  return refuse(PyExc_ValueError, "%s is on %S, expected the device of x", name, object, "device");
}

static bool check_rank(const char *name, PyObject *object, int rank) {
  return (rank >= 1 && rank <= CONVSTEP_MAX_RANK) ||
         refuse(PyExc_ValueError, "%s has %S dimensions, which no argument has", name, object, "ndim");
}

static bool export_tensor(const reader *r, PyObject *object, DLTensor *tensor) {
  for (int i = 0; r->seen && i < SEEN_TENSORS; i++)
    if (r->seen[i].object == object) {
      *tensor = r->seen[i].view;
      return true;
    }
  return exchange->dltensor_from_py_object_no_sync(object, tensor) == 0;
}

static bool read_tensor(reader *r, const char *name, PyObject *object, bool is_new, convstep_tensor *view) {
  DLTensor tensor;
  if (!PyObject_TypeCheck(object, tensor_type))
    return refuse(PyExc_TypeError, "%s is a %S, expected a torch.Tensor", name, (PyObject *)Py_TYPE(object),
                  "__name__");
  if (!export_tensor(r, object, &tensor))
    return refuse(PyExc_ValueError, "%s, on %S, is no dense tensor in memory", name, object, "device");
  if (!r->first_tensor) {
    r->first_tensor = object;
    r->device = tensor.device;
  }
  if (tensor.device.device_type != r->device.device_type || tensor.device.device_id != r->device.device_id)
    return refuse_device(name, object);
  if (!check_rank(name, object, tensor.ndim))
    return false;
  view->data = (char *)tensor.data + tensor.byte_offset;
  view->dtype = dtype_of(tensor.dtype);
  view->rank = tensor.ndim;
  for (int i = 0; i < tensor.ndim; i++) { /* the exchange API's DLPack always has strides */
    view->shape[i] = tensor.shape[i];
    view->strides[i] = tensor.strides[i];
  }
  return is_new || check_storage(name, object, view, tensor.dtype.bits / 8);
}

static bool read_outline(reader *r, const char *name, PyObject *object, convstep_tensor *view) {
  PyObject *device = NULL, *torch_dtype = NULL;
  int dtype = 0, rank = 0;
  long long n[CONVSTEP_MAX_RANK];
  if (!PyArg_ParseTuple(object, "OOii(LLLLL)", &device, &torch_dtype, &dtype, &rank, n, n + 1, n + 2, n + 3,
                        n + 4))
    return false;
  r->first_tensor = r->first_tensor ? r->first_tensor : object;
  if (PyObject_RichCompareBool(device, PyTuple_GetItem(r->first_tensor, 0), Py_EQ) != 1)
    return refuse_device(name, object);
  if (!check_rank(name, object, rank))
    return false;
  *view = convstep_dense(NULL, (convstep_dtype)dtype, rank, (int64_t[]){n[0], n[1], n[2], n[3], n[4]});
  return true;
}

static convstep_tensor take_view(reader *r, const char *name, bool is_new, bool is_operand) {
  convstep_tensor view = {0};
  PyObject *object = take(r);
  if (!object || object == Py_None)
    return view;
  r->failed =
      r->rehearses ? !read_outline(r, name, object, &view) : !read_tensor(r, name, object, is_new, &view);
  if (!r->failed && is_operand && !view.dtype)
    r->failed = !refuse(
        PyExc_TypeError,
        "%s is %S; data may be bfloat16, float16 or float32, indices int32 or int64, and flags also bool",
        name, object, "dtype");
  return view;
}

convstep_tensor take_tensor(reader *r, const char *name) { return take_view(r, name, false, false); }
convstep_tensor take_operand(reader *r, const char *name) { return take_view(r, name, false, true); }
convstep_tensor take_new_output(reader *r, const char *name) { return take_view(r, name, true, true); }
void *take_new_buffer(reader *r, const char *name) { return take_view(r, name, true, false).data; }

/* Returns 1 or 0, or -1 with an exception. */
static int needs_dispatcher(PyObject *tensor) {
  if (Py_TYPE(tensor) != tensor_type) {
    PyObject *dispatch = PyObject_GetAttr((PyObject *)Py_TYPE(tensor), names.torch_dispatch);
    const int overridden = dispatch ? dispatch != default_dispatch : -1;
    Py_XDECREF(dispatch);
    if (overridden)
      return overridden;
  }
  PyObject *negated = PyObject_CallMethodObjArgs(tensor, names.is_neg, NULL);
  const int answer = negated ? negated == Py_True : -1;
  Py_XDECREF(negated);
  return answer;
}

PyObject *need_dispatcher(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  int answer = 0;
  for (Py_ssize_t i = 0; i < count && answer == 0; i++)
    answer = PyObject_TypeCheck(arguments[i], tensor_type) ? needs_dispatcher(arguments[i]) : 0;
  return answer < 0 ? NULL : PyBool_FromLong(answer);
}

PyObject *check_tensor(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  reader r = {arguments, arguments + count};
  PyObject *name = take(&r);
  const char *text = name ? PyUnicode_AsUTF8AndSize(name, NULL) : NULL;
  r.failed = !text;
  (void)take_tensor(&r, text);
  return r.failed ? NULL : Py_NewRef(Py_None);
}
