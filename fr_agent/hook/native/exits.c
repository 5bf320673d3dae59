// Learns the status with which a rank exits. Python shows it to no hook.
#include "native.h"

#include <stdlib.h>
#include <unistd.h>

#pragma weak on_exit  // musl has none

static pid_t owner;
static char *paths;

static void note_status(int status, void *unused) {
  (void)unused;
  if (owner != getpid()) return;
  if (status &= 255) {
    char buffer[32];
    message note = {buffer, 0, sizeof buffer};
    put_number(&note, 2, (uint64_t)status << 1);  // return_code, as a Python launcher would note it
    write_journal(LAUNCHER_NOTE, &note);
  } else {
    for (char *path = paths; *path; path += strlen(path) + 1) unlink(path);
  }
}

// At the exit, a failure's status is added to the journal. After a success the files that are
// listed are deleted: each path ends with a null, and the list with another. False if it cannot.
EXPORT int fr_await_status(const char *unwanted, size_t size) {
  if (!on_exit || !(paths = malloc(size))) return false;
  memcpy(paths, unwanted, size);
  owner = getpid();
  return !on_exit(note_status, NULL);
}
