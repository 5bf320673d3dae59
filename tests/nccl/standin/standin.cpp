// Time, settings and complaints.
#include "standin.h"

#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <ctime>

namespace standin {
double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

long setting(const char* name, long otherwise) {
  const char* text = getenv(name);
  return text ? atol(text) : otherwise;
}

// STANDIN_SPIN is the percentage of a core to burn. The real figure is 100.
void spin(const std::function<bool()>& until) {
  static const long share = setting("STANDIN_SPIN", 100);
  for (double rest_at = now() + share * 1e-5; !until();) {
    if (share < 100 && now() >= rest_at) {
      usleep((100 - share) * 10);
      rest_at = now() + share * 1e-5;
    }
  }
}

Step lasting(double seconds) {
  return [seconds, end = 0.0]() mutable {
    if (!end) end = now() + seconds;
    return now() >= end;
  };
}

void complain(const char* format, ...) {
  char text[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  dprintf(STDERR_FILENO, "STANDIN: %s\n", text);
}
}  // namespace standin
