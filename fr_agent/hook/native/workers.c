// In a rank's child, such as a loader worker: leaves the stack of a fatal signal for the parent,
// which reports it once the child has really died. The signal then takes its usual course.
#include "native.h"

#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WAIT_MS 200  // for another thread that crashed first

EXPORT volatile int fr_faults;  // tells worker.py to leave the file alone

static struct sigaction previous[NSIG];
static atomic_int writing_thread, writing_signal, passed_on_by[NSIG];

// child_deaths.py reads the first line.
static void write_crash(int number) {
  int fd = worker_file();
  char buffer[64];
  message line = {buffer, 0, sizeof buffer};
  put_plain(&line, "Signal "), put_digits(&line, (uint64_t)number, 10);
  put_plain(&line, " at "), put_digits(&line, (uint64_t)now_ns(CLOCK_REALTIME), 10);
  put_plain(&line, "\n");
  fr_faults++;
  if (ftruncate(checked(fd, STACKS), 0) || write(checked(fd, STACKS), buffer, line.size) < 0) return;
  if (has_python()) write_stacks(fd, true, NULL, false);
}

static void on_fault(int number, siginfo_t *info, void *context) {
  (void)context;
  int saved_errno = errno, nobody = 0, thread = (int)syscall(SYS_gettid);
  bool repeats = info->si_code > 0 && !(number == SIGBUS && info->si_code == BUS_MCEERR_AO);
  if (passed_on_by[number] == thread) {
    // The previous handler was itself installed over this one, before a fork.
    previous[number] = (struct sigaction){.sa_handler = SIG_DFL};
  } else if (atomic_compare_exchange_strong(&writing_thread, &nobody, thread)) {
    writing_signal = number;
    write_crash(number);
    writing_thread = 0;
  } else if (writing_thread == thread) {
    // Writing the stack crashed. The process still dies of what it was dying of.
    number = writing_signal, repeats = false;
  } else {
    nanosleep(&(struct timespec){0, WAIT_MS * 1000000}, NULL);
  }
  passed_on_by[number] = thread;
  sigaction(number, &previous[number], NULL);
  // Returning repeats a faulting instruction, so the next handler and the core see the real fault.
  if (!repeats) raise(number);
  errno = saved_errno;
}

EXPORT void fr_catch_in_worker(int number) {
  struct sigaction current;
  if (sigaction(number, NULL, &current)) return;
  if (current.sa_sigaction == on_fault || current.sa_handler == SIG_IGN) return;
  previous[number] = current;
  passed_on_by[number] = 0;
  struct sigaction ours = {.sa_sigaction = on_fault};
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER | (current.sa_flags & SA_RESTART);
  sigaction(number, &ours, NULL);
}

void forget_worker_handlers(void) {
  writing_thread = 0;
  for (int number = 1; number < NSIG; number++) {
    struct sigaction current;
    if (!sigaction(number, NULL, &current) && current.sa_sigaction == on_fault)
      sigaction(number, &previous[number], NULL);
  }
}
