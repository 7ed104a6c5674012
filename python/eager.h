/* What keeps an eager call cheap. */
#ifndef EAGER_H
#define EAGER_H

#include "reader.h"

/* Once, after find_torch. */
bool find_shortcuts(void);

/* Functions of the module. */
fast_function are_plain;
PyObject *bind_runtime(PyObject *module, PyObject *arguments);
PyObject *try_empty(PyObject *module, PyObject *arguments);

/* A shortcut makes a whole call from the extension, if its values are plain and no kernel is forced. */
typedef struct shortcut {
  seen_tensor seen[SEEN_TENSORS]; /* the first values: x and its state */
  PyObject *context, *stream;
} shortcut;

/* It must be closed even if it did not open. That may leave an exception, such as a Ctrl-C within place(). */
bool open_shortcut(shortcut *s, PyObject *const *values, Py_ssize_t count);

/* Returns the result. Without one it returns None, which sends the caller the long way. That is also so for a
 * refusal, which comes before any write: the long way meets it again, and words it for the user. */
PyObject *close_shortcut(const shortcut *s, PyObject *result);

/* What makes a tensor on that device at once, or null. It takes sizes, strides and a dtype. */
PyObject *allocator_for(DLDevice device);

/* As torch.empty_like, and quicker if there is an allocator. */
PyObject *empty_like(const seen_tensor *x, PyObject *allocator);

/* So that autograd refuses a saved copy that has been overwritten. `another` may be null. */
bool note_writes(PyObject *tensor, PyObject *another);

#endif
