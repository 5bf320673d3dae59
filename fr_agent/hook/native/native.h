// Shared by the parts of the native library: deaths.c, probe.c and throws.c.
//
// It is C, and links to no C++ runtime, because it is loaded before torch: bringing in the
// system's libstdc++ first would break packages that need the newer one in their environment.
#pragma once
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))

// Field numbers of ReportRequest in ingest.proto.
enum { RAW_DUMP = 5, SIGNAL = 9, TERMINATE = 10 };

// A protobuf message in a caller's buffer. Nothing here allocates, so signal handlers may use it.
// A field that does not fit is left out.
typedef struct {
  char *data;
  size_t size, capacity;
} message;

static inline void put_varint(message *m, uint64_t value) {
  for (; value > 127; value >>= 7) m->data[m->size++] = (char)(value | 128);
  m->data[m->size++] = (char)value;
}

static inline void put_number(message *m, int field, uint64_t value) {
  if (m->size + 12 > m->capacity) return;
  put_varint(m, (uint64_t)field << 3);
  put_varint(m, value);
}

static inline void put_length(message *m, int field, size_t length) {
  put_varint(m, (uint64_t)field << 3 | 2);
  put_varint(m, length);
}

static inline void put_text(message *m, int field, const char *text) {
  size_t length = strlen(text);
  if (m->size + length + 12 > m->capacity) return;
  put_length(m, field, length);
  memcpy(m->data + m->size, text, length);
  m->size += length;
}

static inline int64_t now_ns(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

int has_journal(void);

// Gives this thread the CUDA context that the hook's other threads have, if they have one.
void bind_thread_like_others(void);

// Appends one ReportRequest to this process's journal, if it has one.
void write_journal(int field, const message *body);
