// Writes a pickle with the opcodes that libtorch uses, which the daemon reads fastest.
#pragma once
#include "native.h"

#include <stdlib.h>

#define MEMO_SLOTS 4096
#define MAX_PICKLE_BYTES (30 << 20)

typedef struct {
  char *data;
  size_t size, capacity;
  bool failed;  // it ran out of memory or past its limit, and is of no use
  uint32_t memoized;
  struct {
    uint32_t at, length, index;  // `at` is where the text lies in `data`; 0 if the slot is free
  } memo[MEMO_SLOTS];
} pickler;

static inline void emit(pickler *p, const void *bytes, size_t count) {
  if (!p->failed && p->size + count > p->capacity) {
    size_t capacity = 2 * (p->size + count) + 16384;
    char *grown = p->size + count <= MAX_PICKLE_BYTES ? realloc(p->data, capacity) : NULL;
    if (grown) p->data = grown, p->capacity = capacity;
    p->failed = !grown;
  }
  if (p->failed) return;
  memcpy(p->data + p->size, bytes, count);
  p->size += count;
}

static inline void emit_opcodes(pickler *p, const char *opcodes) { emit(p, opcodes, strlen(opcodes)); }

static inline void emit_argument(pickler *p, const char *opcode, int64_t value, size_t width) {
  emit_opcodes(p, opcode);
  emit(p, &value, width);  // pickles are little-endian, as x86-64 is
}

// Always eight bytes wide, so that it can be overwritten.
static inline void emit_long(pickler *p, int64_t value) { emit_argument(p, "\x8a\x08", value, 8); }

static inline void emit_int(pickler *p, int64_t value) {
  if (value == (uint8_t)value) emit_argument(p, "K", value, 1);
  else if (value == (uint16_t)value) emit_argument(p, "M", value, 2);
  else if (value == (int32_t)value) emit_argument(p, "J", value, 4);
  else emit_long(p, value);
}

static inline void emit_float(pickler *p, double value) {
  uint64_t bits;
  memcpy(&bits, &value, sizeof bits);
  emit_argument(p, "G", (int64_t)__builtin_bswap64(bits), 8);
}

static inline void emit_text(pickler *p, const char *text, size_t length) {
  uint32_t slot = 2166136261u;
  for (size_t i = 0; i < length; i++) slot = (slot ^ (uint8_t)text[i]) * 16777619u;
  for (slot %= MEMO_SLOTS; p->memo[slot].at; slot = (slot + 1) % MEMO_SLOTS) {
    if (p->memo[slot].length != length || memcmp(p->data + p->memo[slot].at, text, length)) continue;
    uint32_t index = p->memo[slot].index;
    emit_argument(p, index < 256 ? "h" : "j", index, index < 256 ? 1 : 4);
    return;
  }
  emit_argument(p, "X", (int64_t)length, 4);
  size_t at = p->size;
  emit(p, text, length);
  if (p->failed || p->memoized >= MEMO_SLOTS * 3 / 4) return;
  uint32_t index = p->memoized++;
  p->memo[slot].at = (uint32_t)at, p->memo[slot].length = (uint32_t)length;
  p->memo[slot].index = index;
  emit_argument(p, index < 256 ? "q" : "r", index, index < 256 ? 1 : 4);
}

static inline void emit_word(pickler *p, const char *text) { emit_text(p, text, strlen(text)); }

static inline void emit_decimal(pickler *p, uint64_t value) {
  char digits[24];
  message text = {digits, 0, sizeof digits};
  put_digits(&text, value, 10);
  emit_text(p, digits, text.size);
}
