// In a rank's child, such as a loader worker: leaves the stack of a fatal signal for the parent,
// which reports it once the child has really died. The signal then takes its usual course.
#include "native.h"

#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define WAIT_MS 200  // for another thread that crashed first

static struct sigaction previous[NSIG];
static atomic_int writing_thread, writing_signal, passed_on_by[NSIG];
static pid_t worker;
static int file;  // faulthandler has this number too
static char path[PATH_MAX];

// child_file.py reads the first line.
static void write_crash(void) {
  char buffer[64];
  message line = {buffer, 0, sizeof buffer};
  put_plain(&line, "\nSignal "), put_digits(&line, (uint64_t)writing_signal, 10);
  put_plain(&line, " at "), put_digits(&line, (uint64_t)now_ns(CLOCK_REALTIME), 10);
  put_plain(&line, "\n");
  if (write(checked(file, STACKS), buffer, line.size) > 0 && has_python())
    write_stacks(file, true, NULL, false);
}

static void give_up(int number) { syscall(SYS_exit, number); }

static int reopen_and_write_crash(void *unused) {
  (void)unused;
  sigset_t blocked;
  sigfillset(&blocked);
  int faults[] = {SIGSEGV, SIGBUS, SIGABRT, SIGILL, SIGFPE};
  for (size_t i = 0; i < sizeof faults / sizeof *faults; i++) {
    sigaction(faults[i], &(struct sigaction){.sa_handler = give_up}, NULL);
    sigdelset(&blocked, faults[i]);
  }
  sigprocmask(SIG_SETMASK, &blocked, NULL);
  close(file);
  int opened = open(path, O_WRONLY | O_APPEND | O_NONBLOCK | O_NOFOLLOW);
  if (opened >= 0 && dup2(opened, file) == file && !fcntl(file, F_SETSIG, STACKS)) write_crash();
  return 0;
}

static void record_crash(void) {
  if (worker != getpid() || has_journal()) return;  // it was forked from a worker, or is now a rank
  if (checked(file, STACKS) >= 0) return write_crash();
  // The job has closed the file, and may use its number. A brief process that shares this one's
  // memory but not its descriptors can have the number back.
  static _Alignas(16) char stack[1 << 16];
  pid_t writer = clone(reopen_and_write_crash, stack + sizeof stack, CLONE_VM | CLONE_VFORK, NULL);
  if (writer > 0) waitpid(writer, NULL, __WCLONE);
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
    record_crash();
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

EXPORT void fr_start_worker(int descriptor, const char *its_path) {
  worker = getpid(), file = descriptor;
  strncpy(path, its_path, sizeof path - 1);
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

EXPORT void fr_restore_worker_handlers(void) {
  writing_thread = 0;
  for (int number = 1; number < NSIG; number++) {
    struct sigaction current;
    if (!sigaction(number, NULL, &current) && current.sa_sigaction == on_fault)
      sigaction(number, &previous[number], NULL);
  }
}
