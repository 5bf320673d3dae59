// The reporter's wait. It follows Flight Recorder's counters meanwhile, without the GIL, so that
// Python has to wake up only when the job's pace changes.
#include "native.h"

#include <poll.h>

enum { UNCHANGED, MOVED, STOPPED };  // as in core/pace.py

// Polls two descriptors. Every `step_ms` it also looks at the counters: the wait ends if they rise
// by more than `most` in all, or if `most` is above 0 and they have not moved.
EXPORT long fr_wait_for_pace(struct pollfd *descriptors, long milliseconds, long step_ms, long most) {
  int64_t first = 0, last, sum, until = now_ns(CLOCK_MONOTONIC) / 1000000 + milliseconds;
  bool known = step_ms > 0 && sum_counters(&first);
  for (last = first;; last = sum) {
    long left = until - now_ns(CLOCK_MONOTONIC) / 1000000;
    bool is_last = step_ms <= 0 || left <= step_ms;
    if (poll(descriptors, 2, is_last ? (left > 0 ? left : 0) : step_ms) || is_last) return UNCHANGED;
    if (!known || !sum_counters(&sum) || sum < last || sum - first > most) return MOVED;
    if (most && sum == last) return STOPPED;
  }
}
