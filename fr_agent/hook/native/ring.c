// Reads a Flight Recorder's ring where it lies, so that a dump costs only as much as is new.
//
// A dump is a RingDump of ingest.proto. It has the two oldest entries, which show where the ring
// begins; those that were unfinished; and the newest, without a gap. ring_layout.py gives the
// offsets. Nothing is written but the recorder's mutex, which is held for a few entries at a time.
#include "native.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#define ENTRIES_PER_LOCK 32
#define IDS_PER_LOCK 256
#define RESENT 4096  // what the daemon keeps of a recorder
#define MAX_NEW 32768
#define MAX_OPEN 16384
#define OVERLAP_WITHOUT_WATCHDOG 256  // nothing retires there, and only the newest batch is pending
#define MAX_LISTED_MEMBERS 1024
#define COUNTER_WAIT_NS 20000  // PyTorch records an entry in less
#define MAX_DUMP_BYTES (30 << 20)
#define KIND_SLOTS 2048
#define ABSENT ((size_t)-1)

// Field numbers in ingest.proto, by message: RingDump, EntryKind, Counter, Group and Shape.
enum { COUNTERS = 7, GROUPS, KINDS, FIRST_COLUMN };
enum { PG_ID = 1, GROUP_NAME, GROUP_DESCRIPTION, PROFILING_NAME, THREAD_ID, TIMEOUT, INPUT_SIZES,
       OUTPUT_SIZES, INPUT_DTYPES, OUTPUT_DTYPES };
enum { LOCAL_ID = 2, ENQUEUED, COMPLETED };
enum { NAME = 3, RANKS = 5 };
enum { DIMS = 1 };

// RingDump's lists with one value for each entry, from FIRST_COLUMN on.
enum { ID, KIND, COLLECTIVE_SEQ, P2P_SEQ, OP_ID, CREATED_NS, STARTED_NS, COMPLETED_NS, RETIRED,
       DURATION };

// libstdc++'s and c10's containers.
typedef struct { char *begin, *end, *limit; } vector;
typedef struct { int64_t *items; uint32_t count; } small_vector;
typedef struct { cxx_string second, first; } string_pair;
typedef struct { int64_t value; bool present; } optional_time;
typedef struct { float value; bool present; } optional_float;
typedef struct node { int color; struct node *parent, *left, *right; char value[]; } node;
typedef struct { size_t comparison; int color; node *root, *first, *last; size_t count; } map;
typedef struct { unsigned flags; bool created; void *event; } cuda_event;
typedef struct { size_t id; const struct { int64_t enqueued, started, completed; } *status; } status_item;
typedef struct { string_pair name; vector ranks; } members_item;

// In the order in which ring_layout.py gives them.
typedef struct {
  size_t mutex, entries, next, count, epoch, statuses, members;
  size_t entry_size, id, entry_epoch, pg_id, pg_name, collective_seq, p2p_seq, op_id, name, start,
      end, created, timeout, duration, started, completed, input_dims, input_dtypes, output_dims,
      output_dtypes, sizes, thread_id, thread_name, retired;
} layout;

struct ring {
  // First, since read_ring.py reads it here.
  atomic_bool misread;  // an entry was not where or what it should be, so none is read again
  char *recorder;
  layout at;
  const char **dtypes;
  size_t dtype_count;
  bool has_events, has_watchdog;
  int numbers_read;  // by fr_read_counters
  atomic_int lockers;  // our threads that hold the recorder's mutex, or are about to
  // What the dumps so far have shown.
  atomic_size_t epoch, sent, sent_before;  // the last dump may not have been delivered
  size_t groups, open_count, open[MAX_OPEN];  // `open` has ids, newest first
};

typedef struct { uint64_t values[DURATION]; double duration_ms; } row;

// One dump in the making.
typedef struct {
  ring *from;
  size_t epoch, oldest, end;
  size_t *ids, count;  // newest first
  size_t first_chosen;  // an entry before it is there only because it is among the two oldest
  struct { size_t pg_id; bool closed; } batches[256];
  row *rows;
  size_t row_count;
  uint32_t kind_count;
  struct { uint32_t at, length, index; } kinds[KIND_SLOTS];  // by hash; `at` is a place in `out`
  message out;
  bool failed;  // it ran out of memory or past its limit, and is of no use
  size_t open_count, open[MAX_OPEN];  // last, since `open` is not cleared
} dump;

// An event that PyTorch has not yet seen reached, and the time to set if it has been.
typedef struct { cuda_event event; uint64_t *reached_ns; } query;

EXPORT volatile int fr_ring_dumps_refused;  // set from Python while the daemon ignores RingDump

#define OF_RECORDER(r, type, field) (*(type *)((r)->recorder + (r)->at.field))
#define OF_ENTRY(type, field) (*(const type *)(entry + r->at.field))

#define MUTEX(r) (&OF_RECORDER(r, pthread_mutex_t, mutex))

static void lock(ring *r) {
  r->lockers++;
  pthread_mutex_lock(MUTEX(r));
}

static void unlock(ring *r) {
  pthread_mutex_unlock(MUTEX(r));
  r->lockers--;
}

static bool try_lock(ring *r) {
  r->lockers++;
  if (!pthread_mutex_trylock(MUTEX(r))) return true;
  r->lockers--;
  return false;
}

void release_after_fork(ring *r) {
  if (atomic_exchange(&r->lockers, 0)) pthread_mutex_init(MUTEX(r), NULL);
}

static size_t epoch_of(const ring *r) {
  return r->at.epoch == ABSENT ? 0 : OF_RECORDER(r, size_t, epoch);
}

static size_t held_by(ring *r) {
  const vector *entries = &OF_RECORDER(r, vector, entries);
  size_t bytes = (size_t)(entries->end - entries->begin);
  if (bytes % r->at.entry_size) r->misread = true;
  return bytes / r->at.entry_size;
}

// With the lock. NULL once the entry has been overwritten or reset.
static const char *find(const dump *d, size_t id) {
  ring *r = d->from;
  size_t held = held_by(r), age = OF_RECORDER(r, size_t, count) - id;
  if (r->misread || epoch_of(r) != d->epoch || !age || age > held) return NULL;
  size_t index = (OF_RECORDER(r, size_t, next) + held - age) % held;
  const char *entry = OF_RECORDER(r, vector, entries).begin + index * r->at.entry_size;
  // A thread's name is short enough to lie within its string, which ends the entry.
  const cxx_string *thread = &OF_ENTRY(cxx_string, thread_name);
  bool foreign = !r->has_events && (OF_ENTRY(size_t, start) || OF_ENTRY(size_t, end));
  if (OF_ENTRY(size_t, id) != id || thread->data != thread->local || foreign) r->misread = true;
  return r->misread ? NULL : entry;
}

// Whether the daemon has to go on hearing of an entry. Call it for the newest entry first.
static bool is_open(dump *d, const char *entry) {
  const ring *r = d->from;
  bool retired = OF_ENTRY(bool, retired);
  if (!r->has_events) return !retired;
  size_t pg_id = OF_ENTRY(size_t, pg_id), slot = pg_id % 256;
  // A legacy batch's members have no events and never retire. Its closing entry has their state.
  if (!retired && !OF_ENTRY(size_t, end))
    return d->batches[slot].pg_id != pg_id || !d->batches[slot].closed;
  bool closed = retired && OF_ENTRY(optional_time, completed).present;
  d->batches[slot].pg_id = pg_id, d->batches[slot].closed = closed;
  return !closed;
}

// With the lock, which it lets go of now and then.
static void consider(dump *d, size_t id, bool wanted, size_t *looked_at) {
  if (++*looked_at % IDS_PER_LOCK == 0) unlock(d->from), lock(d->from);
  const char *entry = find(d, id);
  bool open = entry && d->from->has_watchdog && is_open(d, entry) && d->open_count < MAX_OPEN;
  if (open) d->open[d->open_count++] = id;
  if (open || (entry && wanted)) d->ids[d->count++] = id;
}

// With the lock. Unless `full`, only what has changed since the last dump is chosen.
static void choose(dump *d, bool full) {
  ring *r = d->from;
  size_t sent = r->epoch == d->epoch ? r->sent : 0, looked_at = 0;
  size_t overlap = full ? RESENT : r->has_watchdog ? 1 : OVERLAP_WITHOUT_WATCHDOG;
  size_t before = r->sent_before;
  if (full && before + RESENT < sent) overlap = sent - before + 1;
  size_t first = sent > d->oldest + overlap ? sent - overlap : d->oldest;
  if (first + MAX_NEW < d->end) first = d->end - MAX_NEW, full = true;
  for (size_t id = d->end; id-- > first;) consider(d, id, true, &looked_at);
  for (size_t id = first; full && r->has_watchdog && id-- > d->oldest;)
    consider(d, id, false, &looked_at);
  for (size_t i = 0; !full && sent && i < r->open_count; i++)
    if (r->open[i] < first) consider(d, r->open[i], true, &looked_at);
}

// Makes room for `bytes` behind a field's number and length.
static bool reserve(dump *d, size_t bytes) {
  message *out = &d->out;
  size_t needed = out->size + bytes + 12;
  if (!d->failed && needed > out->capacity) {
    char *grown = needed <= MAX_DUMP_BYTES ? realloc(out->data, 2 * needed + 4096) : NULL;
    if (grown) out->data = grown, out->capacity = 2 * needed + 4096;
    d->failed = !grown;
  }
  return !d->failed;
}

static void add_number(dump *d, int field, uint64_t value) {
  if (reserve(d, 0)) put_number(&d->out, field, value);
}

static void add_signed(dump *d, int field, int64_t value) {
  add_number(d, field, value < 0 ? ~((uint64_t)value << 1) : (uint64_t)value << 1);
}

static void add_bytes(dump *d, int field, const char *bytes, size_t count) {
  if (!reserve(d, count)) return;
  put_length(&d->out, field, count);
  memcpy(d->out.data + d->out.size, bytes, count);
  d->out.size += count;
}

static void add_string(dump *d, int field, const cxx_string *text) {
  add_bytes(d, field, text->data, text->size);
}

// Makes what has been written since `from` the contents of one field.
static void enclose(dump *d, int field, size_t from) {
  if (!reserve(d, 0)) return;
  char buffer[12];
  message head = {buffer, 0, sizeof buffer};
  put_length(&head, field, d->out.size - from);
  memmove(d->out.data + from + head.size, d->out.data + from, d->out.size - from);
  memcpy(d->out.data + from, buffer, head.size);
  d->out.size += head.size;
}

static void add_numbers(dump *d, int field, const int64_t *values, size_t count) {
  size_t from = d->out.size;
  for (size_t i = 0; i < count && reserve(d, 0); i++) put_varint(&d->out, (uint64_t)values[i]);
  enclose(d, field, from);
}

// `sizes` has all tensors' dimensions in a row. Returns where the next tensor's begin.
static const int64_t *add_shapes(dump *d, int field, const small_vector *dims, const int64_t *sizes) {
  for (uint32_t tensor = 0; tensor < dims->count; sizes += dims->items[tensor++]) {
    size_t from = d->out.size;
    add_numbers(d, DIMS, sizes, (size_t)dims->items[tensor]);
    enclose(d, field, from);
  }
  return sizes;
}

static void add_dtypes(dump *d, int field, const vector *dtypes) {
  const ring *r = d->from;
  for (const char *each = dtypes->begin; each < dtypes->end; each++) {
    const char *name = (uint8_t)*each < r->dtype_count ? r->dtypes[(uint8_t)*each] : "UNKNOWN_SCALAR";
    add_bytes(d, field, name, strlen(name));
  }
}

// The index of the kind that has been written since `from`. One that repeats is taken back.
static uint32_t index_kind(dump *d, size_t from) {
  if (d->failed) return 0;
  const char *kind = d->out.data + from;
  uint32_t length = (uint32_t)(d->out.size - from), slot = 2166136261u;
  for (size_t i = 0; i < length; i++) slot = (slot ^ (uint8_t)kind[i]) * 16777619u;
  for (slot %= KIND_SLOTS; d->kinds[slot].length; slot = (slot + 1) % KIND_SLOTS) {
    if (d->kinds[slot].length != length || memcmp(d->out.data + d->kinds[slot].at, kind, length))
      continue;
    d->out.size = from;
    return d->kinds[slot].index;
  }
  if (d->kind_count < KIND_SLOTS * 3 / 4) {
    d->kinds[slot].at = (uint32_t)from, d->kinds[slot].length = length;
    d->kinds[slot].index = d->kind_count;
  }
  return d->kind_count++;
}

static uint32_t add_kind(dump *d, const char *entry) {
  const ring *r = d->from;
  size_t from = d->out.size;
  add_number(d, PG_ID, OF_ENTRY(uint64_t, pg_id));
  add_string(d, GROUP_NAME, &OF_ENTRY(string_pair, pg_name).first);
  add_string(d, GROUP_DESCRIPTION, &OF_ENTRY(string_pair, pg_name).second);
  add_string(d, PROFILING_NAME, &OF_ENTRY(cxx_string, name));
  add_number(d, THREAD_ID, OF_ENTRY(uint64_t, thread_id));
  add_number(d, TIMEOUT, OF_ENTRY(uint64_t, timeout));
  const int64_t *sizes = OF_ENTRY(small_vector, sizes).items;
  sizes = add_shapes(d, INPUT_SIZES, &OF_ENTRY(small_vector, input_dims), sizes);
  add_shapes(d, OUTPUT_SIZES, &OF_ENTRY(small_vector, output_dims), sizes);
  add_dtypes(d, INPUT_DTYPES, &OF_ENTRY(vector, input_dtypes));
  add_dtypes(d, OUTPUT_DTYPES, &OF_ENTRY(vector, output_dtypes));
  enclose(d, KINDS, from);
  return index_kind(d, from);
}

// Copies a time, or else adds a query for the event that can give it. Returns the queries' end.
static query *copy_time(const optional_time *time, const cuda_event *event, uint64_t *into, query *end) {
  *into = time->present ? (uint64_t)time->value : 0;
  if (event && !time->present) *end++ = (query){*event, into};
  return end;
}

// With the lock. `over`: it is known to have finished, which a batch's member does not show.
static query *add_row(dump *d, const char *entry, bool over, query *end) {
  const ring *r = d->from;
  const optional_float *duration = &OF_ENTRY(optional_float, duration);
  row *added = &d->rows[d->row_count++];
  *added = (row){{[ID] = OF_ENTRY(uint64_t, id),
                  [KIND] = add_kind(d, entry),
                  [COLLECTIVE_SEQ] = OF_ENTRY(uint64_t, collective_seq),
                  [P2P_SEQ] = OF_ENTRY(uint64_t, p2p_seq),
                  [OP_ID] = OF_ENTRY(uint64_t, op_id),
                  [CREATED_NS] = OF_ENTRY(uint64_t, created),
                  [RETIRED] = over || OF_ENTRY(bool, retired)},
                 duration->present ? duration->value : 0};
  end = copy_time(&OF_ENTRY(optional_time, started), OF_ENTRY(cuda_event *const, start),
                  &added->values[STARTED_NS], end);
  return copy_time(&OF_ENTRY(optional_time, completed), OF_ENTRY(cuda_event *const, end),
                   &added->values[COMPLETED_NS], end);
}

// The driver can block, so events are asked without the lock. The event cache keeps them alive.
static void add_rows(dump *d, const size_t *ids, size_t count) {
  query queries[2 * ENTRIES_PER_LOCK], *end = queries;
  lock(d->from);
  while (count--) {
    const char *entry = find(d, ids[count]);
    bool over = d->from->has_watchdog && ids[count] < d->first_chosen;
    if (entry) end = add_row(d, entry, over, end);
  }
  unlock(d->from);
  // As PyTorch has it, an event that was never recorded has been reached.
  for (const query *each = queries; each < end; each++)
    if (!each->event.created || is_reached(each->event.event))
      *each->reached_ns = (uint64_t)now_ns(CLOCK_REALTIME);
}

static void add_columns(dump *d) {
  const row *end = d->rows + d->row_count;
  for (int column = 0; column < DURATION && reserve(d, 10 * d->row_count); column++) {
    size_t from = d->out.size;
    for (const row *each = d->rows; each < end; each++) put_varint(&d->out, each->values[column]);
    enclose(d, FIRST_COLUMN + column, from);
  }
  if (!reserve(d, sizeof(double) * d->row_count)) return;
  put_length(&d->out, FIRST_COLUMN + DURATION, sizeof(double) * d->row_count);
  for (const row *each = d->rows; each < end; each++, d->out.size += sizeof(double))
    memcpy(d->out.data + d->out.size, &each->duration_ms, sizeof(double));  // both little-endian
}

static void visit(const node *at, void (*take)(void *, const void *), void *context) {
  for (; at; at = at->right) visit(at->left, take, context), take(context, at->value);
}

static void add_counter(void *to, const void *value) {
  const status_item *item = value;
  dump *d = to;
  size_t from = d->out.size;
  if (!item->status) return;
  add_number(d, LOCAL_ID, item->id);
  add_signed(d, ENQUEUED, item->status->enqueued), add_signed(d, COMPLETED, item->status->completed);
  enclose(d, COUNTERS, from);
}

// The daemon needs its members only if torch.distributed does not know of it.
static void add_group(void *to, const void *value) {
  const members_item *item = value;
  dump *d = to;
  size_t from = d->out.size, count = (size_t)(item->ranks.end - item->ranks.begin) / sizeof(int64_t);
  if (count > MAX_LISTED_MEMBERS) return;
  add_string(d, NAME, &item->name.first);
  add_numbers(d, RANKS, (const int64_t *)item->ranks.begin, count);
  enclose(d, GROUPS, from);
}

// With the lock. Adds the ring's two oldest entries to the chosen ones.
static void add_oldest(dump *d) {
  size_t held = held_by(d->from), count = OF_RECORDER(d->from, size_t, count);
  size_t oldest = count > held ? count - held : 0;
  d->first_chosen = d->count ? d->ids[d->count - 1] : 0;
  while (d->count && d->ids[d->count - 1] < oldest + 2) d->count--;
  for (size_t id = oldest + 2; id-- > oldest;)
    if (id < d->end) d->ids[d->count++] = id;
}

static void remember(const dump *d, size_t groups) {
  ring *r = d->from;
  memcpy(r->open, d->open, d->open_count * sizeof *d->open);
  r->open_count = d->open_count, r->groups = groups;
  r->sent_before = r->epoch == d->epoch ? r->sent : 0;
  r->epoch = d->epoch;
  r->sent = d->end;
}

static bool write_dump(dump *d, enum extent extent) {
  ring *r = d->from;
  lock(r);
  size_t held = held_by(r), groups = OF_RECORDER(r, map, statuses).count;
  d->epoch = epoch_of(r), d->end = OF_RECORDER(r, size_t, count);
  d->oldest = d->end > held ? d->end - held : 0;
  if (extent != CHANGES || groups != r->groups) visit(OF_RECORDER(r, map, members).root, add_group, d);
  visit(OF_RECORDER(r, map, statuses).root, add_counter, d);
  choose(d, extent != CHANGES);
  add_oldest(d);
  unlock(r);
  if (!(d->rows = malloc((d->count + 1) * sizeof *d->rows))) return false;
  for (size_t left = d->count, step; left; left -= step) {
    step = left < ENTRIES_PER_LOCK ? left : ENTRIES_PER_LOCK;
    add_rows(d, d->ids + left - step, step);
  }
  add_columns(d);
  lock(r);
  // A reset or a wrap in the meantime can leave a dump that the daemon would misread.
  bool whole = epoch_of(r) == d->epoch && (!d->end || find(d, d->end - 1));
  unlock(r);
  if (!whole || d->failed || r->misread) return false;
  if (extent != LAST) remember(d, groups);
  return true;
}

// RingDump's fields from 7 on, for the caller to free; or NULL. Only one thread may ask for any
// extent but LAST.
EXPORT char *fr_dump_ring(ring *r, enum extent extent, size_t *size) {
  if (r->misread || fr_ring_dumps_refused || (r->has_events && !can_query_events())) return NULL;
  dump *d = malloc(sizeof *d);
  size_t *ids = malloc((MAX_NEW + 2 * MAX_OPEN + 2) * sizeof *ids);
  char *data = NULL;
  if (d && ids) {
    memset(d, 0, offsetof(dump, open));
    d->from = r, d->ids = ids;
    if (write_dump(d, extent)) data = d->out.data, *size = d->out.size;
    else free(d->out.data);
    free(d->rows);
  }
  free(d), free(ids);
  return data;
}

EXPORT void fr_free(void *data) { free(data); }

typedef struct { int64_t *next, *end; bool changed; } reading;

static void copy_status(void *into, const void *value) {
  const status_item *item = value;
  reading *to = into;
  if (!item->status || to->next == to->end) return;
  int64_t now[] = {(int64_t)item->id, item->status->enqueued, item->status->completed};
  to->changed |= memcmp(to->next, now, sizeof now) != 0;
  memcpy(to->next, now, sizeof now);
  to->next += 3;
}

// Brings the last reading in `numbers` up to date: each group's id, enqueued and completed. Returns
// how many there are, or -1 if none has changed or the recorder stays locked, as when PyTorch's
// watchdog is stuck in the driver. The caller holds the GIL, so this never sleeps.
EXPORT int fr_read_counters(ring *r, int64_t *numbers, int groups) {
  int64_t until = now_ns(CLOCK_MONOTONIC) + COUNTER_WAIT_NS;
  while (!try_lock(r))
    if (now_ns(CLOCK_MONOTONIC) > until) return -1;
  reading to = {numbers, numbers + 3 * groups, false};
  visit(OF_RECORDER(r, map, statuses).root, copy_status, &to);
  unlock(r);
  int count = (int)(to.next - numbers), before = r->numbers_read;
  r->numbers_read = count;
  return to.changed || count != before ? count : -1;
}

static void add_status(void *sum, const void *value) {
  const status_item *item = value;
  if (item->status) *(int64_t *)sum += item->status->enqueued + item->status->completed;
}

bool add_counters(ring *r, int64_t *sum) {
  if (r->misread || !try_lock(r)) return false;
  visit(OF_RECORDER(r, map, statuses).root, add_status, sum);
  unlock(r);
  return true;
}

// It is never freed, like the recorder. `dtypes` must live as long.
EXPORT ring *fr_open_ring(char *recorder, const layout *at, const char **dtypes, int dtype_count,
                          int has_events, int has_watchdog) {
  ring *r = calloc(1, sizeof *r);
  if (!r) return NULL;
  r->recorder = recorder, r->at = *at, r->dtypes = dtypes, r->dtype_count = (size_t)dtype_count;
  r->has_events = has_events, r->has_watchdog = has_watchdog;
  return r;
}
