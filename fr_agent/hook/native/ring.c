// Reads a Flight Recorder's ring where it lies, so that a dump costs only as much as is new.
//
// A dump is a part of the one that PyTorch would give: the two oldest entries, which show where the
// ring begins; those that were unfinished; and the newest, without a gap. ring_layout.py gives the
// offsets. Nothing is written but the recorder's mutex, which is held for a few entries at a time.
#include "pickler.h"

#include <pthread.h>
#include <stdatomic.h>

#define ENTRIES_PER_LOCK 32
#define IDS_PER_LOCK 256
#define RESENT 4096  // what the daemon keeps of a recorder
#define MAX_NEW 32768
#define MAX_OPEN 16384
#define OVERLAP_WITHOUT_WATCHDOG 256  // nothing retires there, and only the newest batch is pending
#define MAX_LISTED_MEMBERS 1024
#define COUNTER_WAIT_NS 20000  // PyTorch records an entry in less
#define ABSENT ((size_t)-1)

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
  // First, since ring.py reads it here.
  atomic_bool misread;  // an entry was not where or what it should be, so none is read again
  char *recorder;
  layout at;
  const char **dtypes;
  size_t dtype_count;
  bool has_events, has_watchdog;
  int numbers_read;  // by fr_read_counters
  // What the dumps so far have shown.
  atomic_size_t epoch, sent, sent_before;  // the last dump may not have been delivered
  size_t groups, open_count, open[MAX_OPEN];  // `open` has ids, newest first
};

// One dump in the making.
typedef struct {
  ring *from;
  size_t epoch, oldest, end;
  size_t *ids, count;  // newest first
  size_t first_chosen;  // an entry before it is there only because it is among the two oldest
  size_t open_count, open[MAX_OPEN];
  struct { size_t pg_id; bool closed; } batches[256];
  pickler out;
} dump;

// An unfinished entry's events, and where their answers belong in the pickle.
typedef struct {
  const cuda_event *start, *end;
  cuda_event copies[2];
  size_t state_at, started_at, completed_at;
} question;

#define OF_RECORDER(r, type, field) (*(type *)((r)->recorder + (r)->at.field))
#define OF_ENTRY(type, field) (*(const type *)(entry + r->at.field))

static void lock(const ring *r) { pthread_mutex_lock(&OF_RECORDER(r, pthread_mutex_t, mutex)); }
static void unlock(const ring *r) { pthread_mutex_unlock(&OF_RECORDER(r, pthread_mutex_t, mutex)); }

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

static void emit_string(pickler *p, const cxx_string *text) { emit_text(p, text->data, text->size); }

static void emit_pair(pickler *p, const char *key, int64_t value) {
  emit_word(p, key), emit_int(p, value);
}

static const int64_t *emit_sizes(pickler *p, const small_vector *dims, const int64_t *sizes) {
  emit_opcodes(p, "](");
  for (uint32_t tensor = 0; tensor < dims->count; tensor++) {
    emit_opcodes(p, "](");
    for (int64_t i = 0; i < dims->items[tensor]; i++) emit_int(p, *sizes++);
    emit_opcodes(p, "e");
  }
  emit_opcodes(p, "e");
  return sizes;
}

static void emit_dtypes(pickler *p, const ring *r, const vector *dtypes) {
  emit_opcodes(p, "](");
  for (const char *each = dtypes->begin; each < dtypes->end; each++)
    emit_word(p, (uint8_t)*each < r->dtype_count ? r->dtypes[(uint8_t)*each] : "UNKNOWN_SCALAR");
  emit_opcodes(p, "e");
}

// Returns where the value lies. One that an event may yet give is 0 for now.
static size_t emit_time(pickler *p, const char *key, const optional_time *time, bool asked) {
  emit_word(p, key);
  if (time->present || asked) emit_long(p, time->present ? time->value : 0);
  else emit_opcodes(p, "N");
  return p->size - 8;
}

static const char *const STATES[] = {"scheduled", "started", "completed"};  // memo slots 0 to 2

static void emit_state(pickler *p, const ring *r, const char *entry, bool over, question *ask) {
  const optional_time *started = &OF_ENTRY(optional_time, started);
  const optional_time *completed = &OF_ENTRY(optional_time, completed);
  const cuda_event *start = OF_ENTRY(cuda_event *const, start), *end = OF_ENTRY(cuda_event *const, end);
  *ask = (question){0};
  if (start && !started->present) ask->copies[0] = *start, ask->start = &ask->copies[0];
  if (end && !completed->present) ask->copies[1] = *end, ask->end = &ask->copies[1];
  emit_word(p, "state");
  emit_word(p, STATES[completed->present ? 2 : started->present]);
  ask->state_at = p->size - 1;
  ask->started_at = emit_time(p, "time_discovered_started_ns", started, ask->start);
  ask->completed_at = emit_time(p, "time_discovered_completed_ns", completed, ask->end);
  emit_word(p, "retired"), emit_opcodes(p, over || OF_ENTRY(bool, retired) ? "\x88" : "\x89");
}

// `over`: it is known to have finished, which a batch's member does not show by itself.
static void emit_entry(pickler *p, const ring *r, const char *entry, bool over, question *ask) {
  emit_opcodes(p, "}(");
  emit_pair(p, "record_id", OF_ENTRY(int64_t, id));
  emit_pair(p, "pg_id", OF_ENTRY(int64_t, pg_id));
  emit_word(p, "process_group");
  emit_string(p, &OF_ENTRY(string_pair, pg_name).first);
  emit_string(p, &OF_ENTRY(string_pair, pg_name).second), emit_opcodes(p, "\x86");
  emit_word(p, "thread_id"), emit_decimal(p, OF_ENTRY(uint64_t, thread_id));
  emit_pair(p, "collective_seq_id", OF_ENTRY(int64_t, collective_seq));
  emit_pair(p, "p2p_seq_id", OF_ENTRY(int64_t, p2p_seq));
  emit_pair(p, "op_id", OF_ENTRY(int64_t, op_id));
  emit_word(p, "profiling_name"), emit_string(p, &OF_ENTRY(cxx_string, name));
  emit_pair(p, "time_created_ns", OF_ENTRY(int64_t, created));
  if (OF_ENTRY(optional_float, duration).present)
    emit_word(p, "duration_ms"), emit_float(p, OF_ENTRY(optional_float, duration).value);
  const int64_t *sizes = OF_ENTRY(small_vector, sizes).items;
  emit_word(p, "input_sizes"), sizes = emit_sizes(p, &OF_ENTRY(small_vector, input_dims), sizes);
  emit_word(p, "input_dtypes"), emit_dtypes(p, r, &OF_ENTRY(vector, input_dtypes));
  emit_word(p, "output_sizes"), emit_sizes(p, &OF_ENTRY(small_vector, output_dims), sizes);
  emit_word(p, "output_dtypes"), emit_dtypes(p, r, &OF_ENTRY(vector, output_dtypes));
  emit_state(p, r, entry, over, ask);
  emit_pair(p, "timeout_ms", OF_ENTRY(int64_t, timeout));
  emit_opcodes(p, "u");
}

// As PyTorch has it, an event that was never recorded has been reached.
static void answer(pickler *p, const cuda_event *event, char state, size_t state_at, size_t time_at) {
  if (p->failed || !event || (event->created && !is_reached(event->event))) return;
  int64_t now = now_ns(CLOCK_REALTIME);
  memcpy(p->data + time_at, &now, sizeof now);
  if (p->data[state_at] < state) p->data[state_at] = state;
}

// The driver can block, so events are asked without the lock. The event cache keeps them alive.
static void emit_entries(dump *d, const size_t *ids, size_t count) {
  question asked[ENTRIES_PER_LOCK], *end = asked;
  lock(d->from);
  while (count--) {
    const char *entry = find(d, ids[count]);
    bool over = d->from->has_watchdog && ids[count] < d->first_chosen;
    if (entry) emit_entry(&d->out, d->from, entry, over, end++);
  }
  unlock(d->from);
  for (const question *each = asked; each < end; each++) {
    answer(&d->out, each->start, 1, each->state_at, each->started_at);
    answer(&d->out, each->end, 2, each->state_at, each->completed_at);
  }
}

static void visit(const node *at, void (*take)(void *, const void *), void *context) {
  for (; at; at = at->right) visit(at->left, take, context), take(context, at->value);
}

static void emit_status(void *p, const void *value) {
  const status_item *item = value;
  if (!item->status) return;
  emit_decimal(p, item->id), emit_opcodes(p, "}(");
  emit_pair(p, "last_enqueued_collective", item->status->enqueued);
  emit_pair(p, "last_completed_collective", item->status->completed);
  emit_opcodes(p, "u");
}

// The daemon needs them only for a group that torch.distributed does not know of.
static void emit_members(void *p, const void *value) {
  const members_item *item = value;
  const int64_t *rank = (int64_t *)item->ranks.begin, *end = (int64_t *)item->ranks.end;
  if (end - rank > MAX_LISTED_MEMBERS) return;
  emit_string(p, &item->name.first), emit_opcodes(p, "}(");
  emit_word(p, "ranks"), emit_opcodes(p, "](");
  while (rank < end) emit_int(p, *rank++);
  emit_opcodes(p, "eu");
}

// With the lock.
static void emit_head(dump *d, bool with_members) {
  pickler *p = &d->out;
  emit_opcodes(p, "\x80\x02}(");
  for (int i = 0; i < 3; i++) emit_word(p, STATES[i]), emit_opcodes(p, "N");
  emit_word(p, "version"), emit_word(p, "2.10");
  emit_word(p, "pg_config"), emit_opcodes(p, "}(");
  if (with_members) visit(OF_RECORDER(d->from, map, members).root, emit_members, p);
  emit_opcodes(p, "u");
  emit_word(p, "pg_status"), emit_opcodes(p, "}(");
  visit(OF_RECORDER(d->from, map, statuses).root, emit_status, p);
  emit_opcodes(p, "u");
  emit_word(p, "entries"), emit_opcodes(p, "](");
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
  emit_head(d, extent != CHANGES || groups != r->groups);
  choose(d, extent != CHANGES);
  add_oldest(d);
  unlock(r);
  for (size_t left = d->count, step; left; left -= step) {
    step = left < ENTRIES_PER_LOCK ? left : ENTRIES_PER_LOCK;
    emit_entries(d, d->ids + left - step, step);
  }
  emit_opcodes(&d->out, "eu.");
  lock(r);
  // A reset or a wrap in the meantime can leave a dump that the daemon would misread.
  bool whole = epoch_of(r) == d->epoch && (!d->end || find(d, d->end - 1));
  unlock(r);
  if (!whole || d->out.failed || r->misread) return false;
  if (extent != LAST) remember(d, groups);
  return true;
}

// A pickle for the caller to free, or NULL. Only one thread may ask for any extent but LAST.
EXPORT char *fr_dump_ring(ring *r, enum extent extent, size_t *size) {
  if (r->misread || (r->has_events && !can_query_events())) return NULL;
  dump *d = malloc(sizeof *d);
  size_t *ids = malloc((MAX_NEW + 2 * MAX_OPEN + 2) * sizeof *ids);
  char *data = NULL;
  if (d && ids) {
    d->from = r, d->ids = ids, d->count = d->open_count = 0;
    memset(d->batches, 0, sizeof d->batches), memset(&d->out, 0, sizeof d->out);
    if (write_dump(d, extent)) data = d->out.data, *size = d->out.size;
    else free(d->out.data);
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
  while (pthread_mutex_trylock(&OF_RECORDER(r, pthread_mutex_t, mutex)))
    if (now_ns(CLOCK_MONOTONIC) > until) return -1;
  reading to = {numbers, numbers + 3 * groups, false};
  visit(OF_RECORDER(r, map, statuses).root, copy_status, &to);
  unlock(r);
  int count = (int)(to.next - numbers), before = r->numbers_read;
  r->numbers_read = count;
  return to.changed || count != before ? count : -1;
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
