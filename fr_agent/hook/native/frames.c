// Looks at the job's threads from one of the hook's, with the GIL and with the collector off.
//
// Python 3.11 can start a collection inside sys._current_frames(), while it holds the lock on the
// list of threads. A finalizer that needs that lock then waits for ever.
#include "native.h"
#include "python.h"

EXPORT PyObject *fr_without_collector(PyObject *function) {
  int was_enabled = pause_collector();
  PyObject *result = PyObject_CallNoArgs(function);
  if (was_enabled) PyGC_Enable();
  return result;
}

static PyObject *place_of(PyObject *frame) {
  static PyObject *name, *file;
  if (!name) name = PyUnicode_InternFromString("co_name");
  if (!file) file = PyUnicode_InternFromString("co_filename");
  if (!name || !file) return NULL;
  PyObject *code = PyFrame_GetCode(frame);
  PyObject *place = Py_BuildValue("NNi", PyObject_GetAttr(code, name), PyObject_GetAttr(code, file),
                                  PyFrame_GetLineNumber(frame));
  Py_DecRef(code);
  return place;
}

static PyObject *stack_of(PyObject *frame, int depth) {
  PyObject *places = PyList_New(0);
  for (Py_IncRef(frame); places && frame && depth--;) {
    PyObject *place = place_of(frame), *caller = NULL;
    if (place && !PyList_Append(places, place)) caller = PyFrame_GetBack(frame);
    Py_DecRef(place), Py_DecRef(frame);
    frame = caller;
  }
  Py_DecRef(frame);
  return places;
}

// The stacks of the threads whose ids are in `wanted`, as lists of (function, file, line). No other
// thread runs meanwhile, so no frame ends in our hands and has its variables freed here.
EXPORT PyObject *fr_stacks(PyObject *current_frames, PyObject *wanted, int depth) {
  int was_enabled = pause_collector();
  PyObject *frames = PyObject_CallNoArgs(current_frames), *id, *frame;
  PyObject *stacks = frames ? PyDict_New() : NULL;
  for (ssize_t at = 0; stacks && !PyErr_Occurred() && PyDict_Next(frames, &at, &id, &frame);) {
    PyObject *stack = PySequence_Contains(wanted, id) > 0 ? stack_of(frame, depth) : NULL;
    if (stack) PyDict_SetItem(stacks, id, stack);
    Py_DecRef(stack);
  }
  Py_DecRef(frames);
  if (was_enabled) PyGC_Enable();
  if (!PyErr_Occurred()) return stacks;
  Py_DecRef(stacks);
  return NULL;
}

static int drop(void *object) {
  Py_DecRef(object);
  return 0;
}

// Empties a list of the job's objects. If it was the last to hold one, the main thread frees them.
EXPORT void fr_hand_back(PyObject *list) {
  ssize_t count = PyList_Size(list);
  PyObject *taken = PyList_GetSlice(list, 0, count);
  if (!taken) return;
  PyList_SetSlice(list, 0, count, NULL);
  bool last = false;
  for (ssize_t i = 0; i < count; i++) last |= (int)PyList_GetItem(taken, i)->references == 1;
  if (!last || Py_AddPendingCall(drop, taken)) Py_DecRef(taken);
}
