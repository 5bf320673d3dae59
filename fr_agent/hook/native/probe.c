// CUDA events of the hook's own, which show how far the GPU has come in the job's streams.
//
// It uses the CUDA runtime that the job has loaded, and only the device that the job has a context
// on. One thread owns the events: it makes, queries and frees them. Only the job's threads record
// into the job's streams: anything that is put in the default stream is a barrier between all
// blocking streams, and at a moment that the job did not choose it could deadlock them.
#include "native.h"
#include "python.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>

#define EVENTS 1024
#define EVENTS_PER_POLL 100  // bounds the cost to a job that issues thousands of collectives a second
#define MAX_STREAMS 32
#define CALIBRATION_ERROR_NS 2000000
#define CALIBRATION_AGE_NS 10000000000LL
#define NO_GROUP (-1)

enum { NOT_READY = 600, NON_BLOCKING = 1, RELAXED_CAPTURE = 2 };  // CUDA's own values
enum { UNMADE, FREE, CLAIMED, RECORDED };

static struct {
  int (*set_device)(int);
  int (*exchange_capture_mode)(int *);
  int (*is_capturing)(void *, int *);
  int (*query_stream)(void *);
  int (*create_stream)(void **, unsigned);
  int (*create_event)(void **, unsigned);
  int (*record)(void *, void *);
  int (*query)(void *);
  int (*elapsed)(float *, void *, void *);
  int (*take_error)(void);
} cuda;

typedef struct {
  atomic_int state;
  int group;
  void *event, *stream;
  int64_t seq, recorded_ns;
} slot;

// What a poll found. stream_probe.py has the same layout.
typedef struct {
  int64_t oldest_ns, busy, default_advanced, count;
  struct {
    int64_t group, seq, recorded_ns, reached_ns;
  } arrivals[EVENTS];
} reading;

static slot slots[EVENTS];
static atomic_uint next_slot;
EXPORT atomic_int fr_event_allowance;
static atomic_int failed;  // CUDA's first error
static atomic_int bound_device = -1;
// An event that the GPU reached at a known time, by which the others' times are told.
static void *idle_stream, *reference, *candidate;
static int64_t reference_ns;

// PyTorch would take an error that is left on this thread for that of its own next kernel.
static bool succeeded(int result) {
  if (result) cuda.take_error();
  if (result && result != NOT_READY && !failed) failed = result;
  return !result;
}

static bool is_captured(void *stream) {
  int status = 0;
  if (!cuda.is_capturing(stream, &status)) return status;
  cuda.take_error();  // the default stream answers so while a stream that it waits for is captured
  return true;
}

// Gives this thread the job's context, and exempts its queries from other threads' captures.
EXPORT int fr_bind_thread(int device) {
  const char *names[] = {
      "cudaSetDevice",   "cudaThreadExchangeStreamCaptureMode", "cudaStreamIsCapturing",
      "cudaStreamQuery", "cudaStreamCreateWithFlags",           "cudaEventCreateWithFlags",
      "cudaEventRecord", "cudaEventQuery",                      "cudaEventElapsedTime",
      "cudaGetLastError"};
  for (size_t i = 0; i < sizeof names / sizeof *names; i++)
    if (!(((void **)&cuda)[i] = dlsym(RTLD_DEFAULT, names[i]))) return false;
  int mode = RELAXED_CAPTURE;
  bound_device = device;
  return succeeded(cuda.set_device(device)) && succeeded(cuda.exchange_capture_mode(&mode));
}

void bind_thread_like_others(void) {
  int mode = RELAXED_CAPTURE;
  if (bound_device >= 0 && !cuda.set_device(bound_device)) cuda.exchange_capture_mode(&mode);
}

bool can_query_events(void) { return bound_device >= 0; }

bool is_reached(void *cuda_event) {
  if (!cuda.query(cuda_event)) return true;
  cuda.take_error();
  return false;
}

// From the job's thread, just before it issues an operation behind `stream`.
EXPORT void fr_record_event(void *stream, int group, int64_t seq) {
  if (fr_event_allowance-- <= 0) return;
  slot *taken = &slots[next_slot % EVENTS];
  if (failed || is_captured(stream)) return;
  next_slot++;
  if (!atomic_compare_exchange_strong(&taken->state, &(int){FREE}, CLAIMED)) return;
  taken->stream = stream, taken->group = group, taken->seq = seq;
  taken->recorded_ns = now_ns(CLOCK_REALTIME);
  taken->state = succeeded(cuda.record(taken->event, stream)) ? RECORDED : FREE;
}

static atomic_bool main_thread_ran = true;

static int note_main_thread_ran(void *unused) {
  (void)unused;
  main_thread_ran = true;
  return 0;
}

// Whether the main thread has run Python code since the last call. It needs the GIL.
EXPORT int fr_main_thread_has_run(void) {
  if (!atomic_exchange(&main_thread_ran, false)) return false;
  if (Py_AddPendingCall(note_main_thread_ran, NULL)) main_thread_ran = true;  // its queue is full
  return true;
}

static void calibrate(void) {
  int64_t began = now_ns(CLOCK_REALTIME), ended = began;
  if (began - reference_ns < CALIBRATION_AGE_NS) return;
  // The stream may share a hardware queue with one that is stuck, so nothing piles up or waits.
  if (!succeeded(cuda.query(candidate)) || !succeeded(cuda.record(candidate, idle_stream))) return;
  bool reached = false;
  while (!reached && !failed && ended - began < CALIBRATION_ERROR_NS) {
    nanosleep(&(struct timespec){0, 100000}, NULL);
    reached = succeeded(cuda.query(candidate)), ended = now_ns(CLOCK_REALTIME);
  }
  if (!reached || ended - began > CALIBRATION_ERROR_NS) return;
  void *old = reference;
  reference = candidate, candidate = old, reference_ns = (began + ended) / 2;
}

static void make_events(void) {
  if (!idle_stream)
    (void)(succeeded(cuda.create_stream(&idle_stream, NON_BLOCKING)) &&
           succeeded(cuda.create_event(&reference, 0)) && succeeded(cuda.create_event(&candidate, 0)));
  for (unsigned i = 0, first = next_slot; i <= EVENTS_PER_POLL && !failed; i++) {
    slot *next = &slots[(first + i) % EVENTS];
    if (next->state == UNMADE && succeeded(cuda.create_event(&next->event, 0))) next->state = FREE;
  }
}

static void note_arrival(const slot *reached, reading *found) {
  float milliseconds;
  bool timed = reached->group != NO_GROUP && reference_ns &&
               reached->recorded_ns - reference_ns < 6 * CALIBRATION_AGE_NS;
  if (!timed || !succeeded(cuda.elapsed(&milliseconds, reference, reached->event))) return;
  found->arrivals[found->count].group = reached->group;
  found->arrivals[found->count].seq = reached->seq;
  found->arrivals[found->count].recorded_ns = reached->recorded_ns;
  found->arrivals[found->count++].reached_ns = reference_ns + (int64_t)(milliseconds * 1e6);
}

// Frees the events that the GPU has reached.
static void collect(reading *found) {
  const slot *heads[MAX_STREAMS];
  int held = 0;
  for (unsigned i = 0, first = next_slot; i < EVENTS && !failed; i++) {
    slot *each = &slots[(first + i) % EVENTS];
    if (each->state != RECORDED) continue;
    bool behind = false;
    for (int h = 0; h < held; h++)
      behind |= heads[h]->stream == each->stream && heads[h]->recorded_ns <= each->recorded_ns;
    if (behind) continue;
    if (succeeded(cuda.query(each->event))) {
      note_arrival(each, found);
      found->default_advanced |= !each->stream;
      each->state = FREE;
      continue;
    }
    if (held < MAX_STREAMS) heads[held++] = each;
    if (!found->oldest_ns || each->recorded_ns < found->oldest_ns) found->oldest_ns = each->recorded_ns;
  }
}

// From the thread that owns the events. Returns CUDA's first error, for good, or 0.
EXPORT long fr_poll_streams(reading *found) {
  found->oldest_ns = found->busy = found->default_advanced = found->count = 0;
  make_events();
  if (!failed) calibrate();
  collect(found);
  found->busy = !failed && !is_captured(NULL) && !succeeded(cuda.query_stream(NULL));
  fr_event_allowance = EVENTS_PER_POLL;
  return failed;
}
