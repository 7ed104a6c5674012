/* Each question to PyTorch costs 50 to 100 ns, and Python would double that. */
#include "eager.h"

#include "common.h"

enum { CLIP_RANK = 5, MOST_DEVICES = 64 };

static struct {
  PyObject *parameter, *forward_ad, *current_level, *is_grad_enabled, *empty_like, *increment_version;
  PyObject *empty_on_cuda, *empty_on_cpu;             /* Inductor's, which skip the dispatcher */
  PyObject *is_neg, *requires_grad, *is_meta, *dtype; /* Tensor's own descriptors */
  PyObject *current_stream, *current_device;
  PyObject *observers[4]; /* each returns something true while a mode or a tracer is on */
} torch;

/* From _runtime.py. */
static struct { PyObject *get_forced, *place; } package;

static bool find(PyObject **found, const char *module_name, const char *name) {
  PyObject *module = PyImport_ImportModule(module_name);
  *found = module ? PyObject_GetAttrString(module, name) : NULL;
  Py_XDECREF(module);
  return *found;
}

static bool find_member(PyObject **found, const char *name) {
  return (*found = PyObject_GetAttrString((PyObject *)tensor_type, name));
}

bool find_shortcuts(void) {
  return find(&torch.parameter, "torch.nn", "Parameter") &&
         find(&torch.forward_ad, "torch.autograd", "forward_ad") &&
         (torch.current_level = PyUnicode_InternFromString("_current_level")) &&
         find(&torch.is_grad_enabled, "torch", "is_grad_enabled") &&
         find(&torch.empty_like, "torch", "empty_like") &&
         find(&torch.increment_version, "torch._C", "_increment_version") &&
         find(&torch.empty_on_cuda, "torch._C._dynamo.guards", "_empty_strided_cuda") &&
         find(&torch.empty_on_cpu, "torch._C._dynamo.guards", "_empty_strided_cpu") &&
         find(&torch.observers[0], "torch._C", "_len_torch_dispatch_stack") &&
         find(&torch.observers[1], "torch._C", "_len_torch_function_stack") &&
         find(&torch.observers[2], "torch._C", "_is_tracing") &&
         find(&torch.observers[3], "torch._C", "_are_functorch_transforms_active") &&
         find_member(&torch.is_neg, "is_neg") && find_member(&torch.requires_grad, "requires_grad") &&
         find_member(&torch.is_meta, "is_meta") && find_member(&torch.dtype, "dtype");
}

PyObject *bind_runtime(PyObject *module, PyObject *arguments) {
  if (!PyArg_ParseTuple(arguments, "OO", &package.get_forced, &package.place))
    return NULL;
  Py_INCREF(package.get_forced);
  Py_INCREF(package.place);
  return Py_NewRef(Py_None);
}

/* These two consume an answer. One that is an exception only ends the shortcut: the long way meets it again.
 */
static long number_of(PyObject *answer) {
  const long number = answer ? PyLong_AsLong(answer) : -1;
  Py_XDECREF(answer);
  if (number == -1)
    PyErr_Clear();
  return number;
}

static bool is_no(PyObject *answer) { return number_of(answer) == 0; }

static PyObject *get(PyObject *descriptor, PyObject *tensor) {
  const descrgetfunc getter = (descrgetfunc)PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_get);
  return getter(descriptor, tensor, NULL);
}

static bool is_unobserved(void) {
  for (int i = 0; i < CS_COUNT(torch.observers); i++)
    if (!is_no(PyObject_CallNoArgs(torch.observers[i])))
      return false;
  return true;
}

static bool is_ordinary(PyObject *object) {
  return Py_TYPE(object) == tensor_type || (PyObject *)Py_TYPE(object) == torch.parameter;
}

static bool look_at(PyObject *object, DLTensor *view) {
  const bool is_dense = is_ordinary(object) && exchange->dltensor_from_py_object_no_sync(object, view) == 0;
  if (!is_dense)
    PyErr_Clear();
  return is_dense;
}

static bool is_plain_call(PyObject *const *values, Py_ssize_t count) {
  bool plain = count > 0 && is_ordinary(values[0]) && is_unobserved() &&
               number_of(PyObject_GetAttr(torch.forward_ad, torch.current_level)) < 0;
  const bool has_gradients = plain && !is_no(PyObject_CallNoArgs(torch.is_grad_enabled));
  for (PyObject *const *each = values; plain && each < values + count; each++)
    if (is_ordinary(*each))
      plain = is_no(PyObject_CallFunctionObjArgs(torch.is_neg, *each, NULL)) &&
              (!has_gradients || is_no(get(torch.requires_grad, *each)));
    else
      plain = *each == Py_None || !PyObject_TypeCheck(*each, tensor_type);
  return plain;
}

PyObject *are_plain(PyObject *module, PyObject *const *values, Py_ssize_t count) {
  return PyBool_FromLong(is_plain_call(values, count) && is_no(get(torch.is_meta, values[0])));
}

/* ---- Whole calls ---- */

static bool is_forced(void) {
  PyObject *choice = PyObject_CallNoArgs(package.get_forced);
  Py_XDECREF(choice);
  return choice != Py_None;
}

/* Calls a function that a PyTorch without CUDA lacks, and which is therefore looked up at its first use. */
static PyObject *ask_cuda(PyObject **function, const char *name, PyObject *argument) {
  return *function || find(function, "torch._C", name)
             ? PyObject_CallFunctionObjArgs(*function, argument, NULL)
             : NULL;
}

/* Not DLPack's current_work_stream: that gives the null stream once a PrivateUse1 backend is registered. */
static PyObject *current_cuda_stream(int device) {
  PyObject *index = PyLong_FromLong(device);
  PyObject *stream = index ? ask_cuda(&torch.current_stream, "_cuda_getCurrentRawStream", index) : NULL;
  Py_XDECREF(index);
  return stream;
}

/* As place() does, which a CUDA device needs only once. */
static bool find_place(shortcut *s) {
  static PyObject *cuda_contexts[MOST_DEVICES];
  const DLDevice device = s->seen[0].view.device;
  PyObject **known = device.device_type == kDLCUDA && device.device_id < MOST_DEVICES
                         ? &cuda_contexts[device.device_id]
                         : NULL;
  if (known && *known) {
    s->context = Py_NewRef(*known);
    s->stream = current_cuda_stream(device.device_id);
    return s->stream;
  }
  PyObject *pair = PyObject_CallFunctionObjArgs(package.place, s->seen[0].object, NULL);
  if (!pair)
    return false;
  s->context = Py_NewRef(PyTuple_GetItem(pair, 0));
  s->stream = Py_NewRef(PyTuple_GetItem(pair, 1));
  if (known)
    *known = Py_NewRef(s->context);
  Py_DECREF(pair);
  return true;
}

bool open_shortcut(shortcut *s, PyObject *const *values, Py_ssize_t count) {
  *s = (shortcut){0};
  bool opens = count >= SEEN_TENSORS && is_plain_call(values, count) && !is_forced();
  for (int i = 0; opens && i < SEEN_TENSORS; i++) {
    s->seen[i].object = values[i];
    opens = look_at(values[i], &s->seen[i].view);
  }
  return opens && find_place(s);
}

PyObject *close_shortcut(const shortcut *s, PyObject *result) {
  Py_XDECREF(s->context);
  Py_XDECREF(s->stream);
  if (!result && PyErr_Occurred() &&
      (PyErr_ExceptionMatches(PyExc_ValueError) || PyErr_ExceptionMatches(PyExc_TypeError)))
    PyErr_Clear();
  return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

bool note_writes(PyObject *tensor, PyObject *another) {
  PyObject *tensors = PyTuple_Pack(another ? 2 : 1, tensor, another);
  PyObject *answer = tensors ? PyObject_CallFunctionObjArgs(torch.increment_version, tensors, NULL) : NULL;
  Py_XDECREF(tensors);
  Py_XDECREF(answer);
  return answer;
}

/* ---- New tensors ---- */

PyObject *allocator_for(DLDevice device) {
  if (device.device_type != kDLCUDA)
    return device.device_type == kDLCPU ? torch.empty_on_cpu : NULL;
  const long current = number_of(ask_cuda(&torch.current_device, "_cuda_getDevice", NULL));
  return current == device.device_id ? torch.empty_on_cuda : NULL;
}

static PyObject *tuple_of(const int64_t *numbers, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *number = PyLong_FromLongLong(numbers[i]);
    if (!number || PyTuple_SetItem(tuple, i, number) < 0)
      Py_CLEAR(tuple);
  }
  return tuple;
}

static PyObject *allocate(PyObject *allocator, int rank, const int64_t *shape, const int64_t *strides,
                          PyObject *dtype) {
  PyObject *sizes = tuple_of(shape, rank), *steps = sizes ? tuple_of(strides, rank) : NULL;
  PyObject *tensor = steps ? PyObject_CallFunctionObjArgs(allocator, sizes, steps, dtype, NULL) : NULL;
  Py_XDECREF(sizes);
  Py_XDECREF(steps);
  return tensor;
}

static bool is_contiguous(const DLTensor *tensor) {
  bool contiguous = true;
  int64_t elements = 1;
  for (int i = tensor->ndim - 1; i >= 0; elements *= tensor->shape[i--])
    contiguous = contiguous && (tensor->shape[i] == 1 || tensor->strides[i] == elements);
  return contiguous || elements == 0;
}

PyObject *empty_like(const seen_tensor *x, PyObject *allocator) {
  const DLTensor *view = &x->view;
  if (!allocator || !is_contiguous(view))
    return PyObject_CallFunctionObjArgs(torch.empty_like, x->object, NULL);
  PyObject *dtype = get(torch.dtype, x->object);
  PyObject *result = dtype ? allocate(allocator, view->ndim, view->shape, view->strides, dtype) : NULL;
  Py_XDECREF(dtype);
  return result;
}

PyObject *try_empty(PyObject *module, PyObject *arguments) {
  PyObject *x = NULL, *sizes = NULL, *dtype = NULL;
  if (!PyArg_ParseTuple(arguments, "OO!O", &x, &PyTuple_Type, &sizes, &dtype))
    return NULL;
  DLTensor tensor;
  const Py_ssize_t rank = PyTuple_Size(sizes);
  PyObject *allocator =
      rank <= CLIP_RANK && is_unobserved() && look_at(x, &tensor) ? allocator_for(tensor.device) : NULL;
  int64_t shape[CLIP_RANK];
  for (int i = 0; allocator && i < rank; i++)
    if ((shape[i] = number_of(Py_NewRef(PyTuple_GetItem(sizes, i)))) <= 0)
      allocator = NULL;
  if (!allocator)
    return Py_NewRef(Py_None);
  const bool last = rank == CLIP_RANK && tensor.ndim == CLIP_RANK && tensor.shape[1] > 1 &&
                    tensor.strides[1] == 1 && !is_contiguous(&tensor);
  const convstep_tensor view = (last ? convstep_channels_last : convstep_dense)(NULL, 0, (int)rank, shape);
  return allocate(allocator, view.rank, view.shape, view.strides, dtype);
}
