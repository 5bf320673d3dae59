// The hook's own Python threads: how they start, and how they take and release the GIL.
//
// Python collects garbage on whichever thread allocates past a threshold, and runs the job's
// finalizers there. So the thresholds are raised for as long as a thread of ours runs. The job's
// next allocation then starts the collection that was due.
#include "native.h"
#include "python.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HEADROOM 100000  // not endless, so that a thread which never lets go causes no leak
#define GENERATIONS 3

EXPORT int fr_has_gil;
static pthread_key_t own_key;  // has a value on the hook's threads
static atomic_int running, waiting;  // of them: those that are past the GIL, and those that want it
static atomic_uint turns;
static PyObject *get_threshold, *set_threshold;
static int guarded;  // how many generations, from the youngest
static int raised[GENERATIONS];  // each threshold as it was left here, or 0

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&own_key, NULL); }

// Without a GIL, the job would see the collector switched off.
int pause_collector(void) { return fr_has_gil && PyGC_Disable(); }

static bool read_thresholds(int *values) {
  PyObject *found = PyObject_CallNoArgs(get_threshold);
  bool read = found && PyArg_ParseTuple(found, "iii", values, values + 1, values + 2);
  Py_DecRef(found);
  // One that the job has set meanwhile, through the original function, stays as it is.
  for (int i = 0; read && i < GENERATIONS; i++)
    if (raised[i] && values[i] == raised[i]) values[i] -= HEADROOM;
  return read;
}

static void move_thresholds(bool up) {
  if (!guarded) return;
  int values[GENERATIONS], was_enabled = pause_collector();
  if (read_thresholds(values)) {
    for (int i = 0; i < GENERATIONS; i++) {
      bool moves = up && i < guarded && values[i] > 0 && values[i] < INT_MAX - HEADROOM;
      raised[i] = moves ? values[i] += HEADROOM : 0;
    }
    Py_DecRef(PyObject_CallFunction(set_threshold, "iii", values[0], values[1], values[2]));
  }
  PyErr_Clear();
  if (was_enabled) PyGC_Enable();
}

// With the GIL, as a thread of ours begins to run Python.
EXPORT void fr_enter(void) {
  turns++;
  if (running++ == 0) move_thresholds(true);
}

// With the GIL, before it blocks or ends.
EXPORT void fr_leave(void) {
  if (--running == 0) move_thresholds(false);
}

// Takes gc.get_threshold and gc.set_threshold, which must live on. With 0 it stops.
EXPORT void fr_guard_collector(PyObject *get, PyObject *set, int generations) {
  move_thresholds(false);
  get_threshold = get, set_threshold = set, guarded = generations;
  if (running) move_thresholds(true);
}

// The thresholds that the job has set.
EXPORT PyObject *fr_job_thresholds(void) {
  int values[GENERATIONS];
  return read_thresholds(values) ? Py_BuildValue("iii", values[0], values[1], values[2]) : NULL;
}

// Sets them. A thread of ours may be waiting for the GIL half-way, so they are raised again at once.
EXPORT PyObject *fr_set_job_thresholds(PyObject *arguments) {
  PyObject *type, *error, *traceback;
  move_thresholds(false);
  PyObject *result = PyObject_CallObject(set_threshold, arguments);
  PyErr_Fetch(&type, &error, &traceback);
  if (running) move_thresholds(true);
  PyErr_Restore(type, error, traceback);
  return result;
}

void *release_gil(void) {
  if (pthread_getspecific(own_key)) fr_leave();
  return PyEval_SaveThread();
}

void take_gil(void *state) {
  int error = errno, own = !!pthread_getspecific(own_key);
  waiting += own;
  PyEval_RestoreThread(state);
  if (own) fr_enter();
  waiting -= own;
  errno = error;
}

bool is_kept_from_gil(unsigned *last_turns) {
  unsigned before = *last_turns;
  return (*last_turns = turns) == before && (waiting || running);
}

// Calls a C function of whole numbers and pointers without the GIL.
EXPORT long fr_call(long (*function)(long, long, long, long, long), long a, long b, long c, long d,
                    long e) {
  void *state = release_gil();
  long result = function(a, b, c, d, e);
  take_gil(state);
  return result;
}

void block_signals(sigset_t *before) {
  int faults[] = {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE};
  sigset_t all;
  sigfillset(&all);
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) sigdelset(&all, faults[i]);
  pthread_sigmask(SIG_BLOCK, &all, before);
}

// Starts a thread that receives no signals, and counts as running from now on.
EXPORT PyObject *fr_spawn(PyObject *start_new_thread, PyObject *target) {
  sigset_t before;
  fr_enter();
  block_signals(&before);
  PyObject *started = PyObject_CallFunction(start_new_thread, "O()", target);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (!started) {
    int was_enabled = pause_collector();
    PyErr_Clear(), fr_leave();
    if (was_enabled) PyGC_Enable();
  }
  return started ? started : Py_BuildValue("");
}

// The new thread's first call. Returns whether profilers and debuggers are now kept off it.
EXPORT int fr_adopt(void) {
  pthread_setspecific(own_key, &own_key);
  if (PyThreadState_EnterTracing) PyThreadState_EnterTracing(PyThreadState_Get());
  return !!PyThreadState_EnterTracing;
}

// In a forked child, which has none of these threads.
void forget_threads(void) {
  if (running) move_thresholds(false);
  running = waiting = 0;
}

// Waits while the flag is 0, on the monotonic clock. Negative milliseconds mean no limit.
EXPORT long fr_wait(atomic_int *flag, long milliseconds) {
  struct timespec limit = {milliseconds / 1000, milliseconds % 1000 * 1000000};
  return syscall(SYS_futex, flag, FUTEX_WAIT_PRIVATE, 0, milliseconds < 0 ? NULL : &limit);
}

// A signal handler may call it.
EXPORT void fr_wake(atomic_int *flag) {
  if (!atomic_exchange(flag, 1)) syscall(SYS_futex, flag, FUTEX_WAKE_PRIVATE, INT_MAX);
}
