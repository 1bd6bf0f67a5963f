#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "sdk/sdk.h"

enum {
    THREAD_NOTE_WORDS = sizeof(struct kymo_thread_note) / sizeof(uint64_t),
    /* The most that goes before a record: a base and a thread note. */
    PREAMBLE_WORDS = 2 + 1 + THREAD_NOTE_WORDS,
    SMALL_CHUNK_WORDS = KYMO_SHM_PAGE_SIZE / 14 / sizeof(uint64_t) - 8,
    /* A writer that fills a word within this many ticks, on average, deserves a whole page. */
    BUSY_TICKS_PER_WORD = 1 << 14,
    /* A burst that has taken this many pages since the last drain wakes the recorder. */
    BURST_PAGES = 128,
    /* A backlog that has grown by this many pages, or lost events, may mean a dead recorder. */
    CHECK_EVERY_PAGES = 32,
    CHECK_EVERY_LOSSES = 1 << 16,
    PARKING_PLACES = 32,
};

/* What a cursor's inline users need not know. */
struct writer {
    uint64_t key;            /* of the gate that the rest belongs to */
    struct kymo_chunk chunk; /* none if its bytes are NULL */
    uint64_t chunk_ticks;    /* when the chunk was taken */
    uint32_t id, sequence;
    uint32_t opened, closed; /* as in a chunk's header */
    bool uses_counter, introduced;
};

/* The second writer of a thread serves signal handlers that interrupt the first. */
struct seat {
    struct writer writers[2];
    struct kymo_cursor_ handler_cursor;
    uint32_t number;
};

_Static_assert(sizeof(struct seat) <= KYMO_SEAT_SIZE, "it fits");

KYMO_THREAD_ struct kymo_cursor_ kymo_cursor_;
static KYMO_THREAD_ _Atomic(struct seat *) own_seat;

/* A thread that exits leaves its writer for the next, so that short threads share chunks. */
enum parking_state {
    PARKING_EMPTY,
    PARKING_BUSY,
    PARKING_FULL,
};

static struct parking_place {
    _Atomic enum parking_state state;
    struct kymo_cursor_ cursor;
    struct writer writer;
} parking[PARKING_PLACES];

/* For each size of chunk: the recorder's count of drains, and the first page not tried since. */
static _Atomic uint64_t searches[2];
/* The same count of drains, and the whole pages taken since. */
static _Atomic uint64_t burst;
/* Above every page that has been used. Racing threads may leave it a little low. */
static _Atomic uint32_t pages_used;
static _Atomic uint32_t last_writer_id;
/* Writers that have a chunk. */
static atomic_int holders;
static _Atomic int64_t boottime_offset_ns;
static pthread_key_t exit_key;
static atomic_bool has_exit_key;

static uint64_t read_ticks(const struct writer *writer)
{
    if (writer->uses_counter)
        return kymo_ticks_();
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return (uint64_t)(now.tv_sec * 1000000000 + now.tv_nsec -
                      atomic_load_explicit(&boottime_offset_ns, memory_order_relaxed));
}

/* Takes the lowest free chunk, whose memory is the likeliest to be mapped and cached. */
static bool find_chunk(enum kymo_layout layout, uint32_t page_limit, struct kymo_chunk *chunk)
{
    _Atomic uint64_t *search = &searches[layout == KYMO_LAYOUT_1];
    /* Pairs with the recorder's release: the chunks that it freed before are seen as free. */
    uint64_t drains = atomic_load_explicit(&kymo_sdk.control->drains, memory_order_acquire);
    uint64_t last = atomic_load_explicit(search, memory_order_relaxed);
    uint32_t page = last >> 32 == drains ? (uint32_t)last : 0;
    if (page >= page_limit || !kymo_sdk_map())
        return false;
    struct kymo_pages pages = kymo_sdk_pages();
    while (page < page_limit && !kymo_moved(kymo_chunk_begin_write(&pages, page, layout, chunk)))
        page++;
    atomic_store_explicit(search, drains << 32 | page, memory_order_relaxed);
    return page < page_limit;
}

static void mark_touched(uint32_t page)
{
    /* Always a write, so that it pairs with the recorder's exchange, which then sees the chunk. */
    _Atomic uint32_t *touched = &kymo_sdk.control->pages_touched;
    uint32_t seen = atomic_load_explicit(touched, memory_order_relaxed);
    while (!atomic_compare_exchange_weak_explicit(touched, &seen, seen > page ? seen : page + 1,
                                                  memory_order_release, memory_order_relaxed)) {
    }
}

static void watch_backlog(const struct kymo_chunk *chunk)
{
    if (chunk->page >= atomic_load_explicit(&pages_used, memory_order_relaxed))
        atomic_store_explicit(&pages_used, chunk->page + 1, memory_order_relaxed);
    if (!chunk->index && (chunk->page + 1) % CHECK_EVERY_PAGES == 0)
        kymo_sdk_check_recorder(atomic_load_explicit(&pages_used, memory_order_relaxed));
}

/* Racing threads may miscount, which only delays the wake-up. */
static void count_burst(void)
{
    uint64_t drains = atomic_load_explicit(&kymo_sdk.control->drains, memory_order_relaxed);
    uint64_t last = atomic_load_explicit(&burst, memory_order_relaxed);
    uint32_t pages = last >> 32 == drains ? (uint32_t)last + 1 : 1;
    atomic_store_explicit(&burst, drains << 32 | pages, memory_order_relaxed);
    if (pages == BURST_PAGES)
        kymo_sdk_wake();
}

static void release_chunk(struct writer *writer, bool is_last)
{
    if (!writer->chunk.bytes)
        return;
    kymo_chunk_header(&writer->chunk)->is_last = is_last;
    if (is_last)
        atomic_fetch_sub_explicit(&holders, 1, memory_order_relaxed);
    struct kymo_pages pages = kymo_sdk_pages();
    /* Contention means that other threads are making progress, which cannot go on for long. */
    for (int attempt = 0; attempt < 64; attempt++)
        if (kymo_chunk_end_write(&pages, &writer->chunk) != KYMO_MOVE_CONTENDED)
            break;
    writer->chunk.bytes = NULL;
}

static uint32_t usable_pages(void)
{
    int pages = KYMO_SHM_BACKLOG_PAGES + atomic_load_explicit(&holders, memory_order_relaxed) / 14;
    return pages < KYMO_SHM_PAGES ? (uint32_t)pages : KYMO_SHM_PAGES;
}

/* Keeps the old chunk unless there is a new one, as its header is where drops are told. */
static bool next_chunk(struct kymo_cursor_ *cursor, struct writer *writer, uint32_t words,
                       uint64_t ticks)
{
    bool needs_page = words > SMALL_CHUNK_WORDS;
    bool is_busy = ticks - writer->chunk_ticks < (uint64_t)cursor->used * BUSY_TICKS_PER_WORD;
    /* Threads that were busy once keep their pages, so half is left for small chunks. */
    uint32_t pages = usable_pages();
    uint32_t page_limit = needs_page ? pages : is_busy ? KYMO_SHM_BACKLOG_PAGES / 2 : 0;
    struct kymo_chunk chunk;
    if (!find_chunk(KYMO_LAYOUT_1, page_limit, &chunk) &&
        (needs_page || !find_chunk(KYMO_LAYOUT_14, pages, &chunk)))
        return false;

    struct kymo_chunk_header *header = kymo_chunk_header(&chunk);
    header->writer = writer->id;
    header->sequence = writer->sequence++;
    header->opened = writer->opened;
    atomic_store_explicit(&header->closed, 0, memory_order_relaxed);
    atomic_store_explicit(&header->committed, 0, memory_order_relaxed);
    /* Pairs with the recorder's acquire, which then sees the rest of the header. */
    atomic_store_explicit(&header->recording, (uint32_t)writer->key, memory_order_release);
    mark_touched(chunk.page);

    if (!writer->chunk.bytes)
        atomic_fetch_add_explicit(&holders, 1, memory_order_relaxed);
    release_chunk(writer, false);
    writer->chunk = chunk;
    writer->chunk_ticks = ticks;
    writer->opened = writer->closed = 0;
    cursor->words = (uint64_t *)(void *)(header + 1);
    cursor->used = 0;
    cursor->capacity = kymo_chunk_capacity(&chunk);
    if (chunk.size > KYMO_SHM_PAGE_SIZE / 2)
        count_burst();
    watch_backlog(&chunk);
    return true;
}

static void count_loss(void)
{
    uint64_t lost = atomic_fetch_add_explicit(&kymo_sdk.control->lost, 1, memory_order_relaxed);
    if (lost % CHECK_EVERY_LOSSES == 0)
        kymo_sdk_check_recorder(atomic_load_explicit(&pages_used, memory_order_relaxed));
}

/* Remembers what a dropped record does to the nesting of spans. */
static void drop(struct kymo_cursor_ *cursor, struct writer *writer, uint32_t kind)
{
    cursor->capacity = cursor->used;
    count_loss();
    if (kind == KYMO_EVENT_BEGIN || kind == KYMO_HIDDEN_BEGIN_) {
        writer->opened++;
    } else if (kind == KYMO_EVENT_END && writer->opened) {
        writer->opened--;
    } else if (kind == KYMO_EVENT_END && writer->chunk.bytes) {
        /* Pairs with the recorder's acquire, which then sees the chunk's last record. */
        atomic_store_explicit(&kymo_chunk_header(&writer->chunk)->closed, ++writer->closed,
                              memory_order_release);
    }
}

static bool claim(struct parking_place *place, enum parking_state from)
{
    /* Pairs with the stores that end each claim, and so hands over the place's contents. */
    return atomic_load_explicit(&place->state, memory_order_relaxed) == from &&
           atomic_compare_exchange_strong(&place->state, &from, PARKING_BUSY);
}

static bool unpark(struct kymo_cursor_ *cursor, struct writer *writer, uint64_t key)
{
    for (struct parking_place *place = parking; place < parking + PARKING_PLACES; place++) {
        if (!claim(place, PARKING_FULL))
            continue;
        *cursor = place->cursor;
        *writer = place->writer;
        atomic_store(&place->state, PARKING_EMPTY);
        if (writer->key == key)
            return true;
        release_chunk(writer, true);
    }
    return false;
}

static bool park(const struct kymo_cursor_ *cursor, const struct writer *writer)
{
    for (struct parking_place *place = parking; place < parking + PARKING_PLACES; place++) {
        if (!claim(place, PARKING_EMPTY))
            continue;
        place->cursor = *cursor;
        place->writer = *writer;
        atomic_store(&place->state, PARKING_FULL);
        return true;
    }
    return false;
}

/* A chunk from before a fork is the parent's, and is no longer even mapped. */
static void abandon(struct writer *writer)
{
    if (writer->key >> 32 == KYMO_LOAD_(kymo_gate_->epoch))
        release_chunk(writer, true);
}

__attribute__((noinline)) static void join_recording(struct kymo_cursor_ *cursor,
                                                     struct writer *writer, uint64_t key)
{
    int saved_errno = errno;
    abandon(writer);
    if (!unpark(cursor, writer, key)) {
        *cursor = (struct kymo_cursor_){ .busy = 1 };
        *writer = (struct writer){
            .key = key,
            .id = atomic_fetch_add_explicit(&last_writer_id, 1, memory_order_relaxed),
            .uses_counter = kymo_sdk.control->settings.tick_source == KYMO_TICKS_COUNTER,
        };
        if (!writer->uses_counter) {
            int cancel_state;
            pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
            atomic_store(&boottime_offset_ns, kymo_boottime_offset_ns());
            pthread_setcancelstate(cancel_state, NULL);
        }
    }
    writer->introduced = false;
    cursor->key = 0;
    errno = saved_errno;
}

static uint64_t *put_head(struct kymo_cursor_ *cursor, uint32_t head, uint64_t ticks)
{
    return kymo_cursor_put_(cursor, head, kymo_record_payload_words(head), ticks);
}

static void put_base(struct kymo_cursor_ *cursor, uint64_t ticks)
{
    cursor->base = ticks;
    *put_head(cursor, kymo_record_head(KYMO_RECORD_NOTE, KYMO_NOTE_BASE, 1), ticks) = ticks;
}

static void put_thread(struct kymo_cursor_ *cursor, enum kymo_note kind, uint64_t ticks)
{
    int saved_errno = errno;
    struct kymo_thread_note note = { .tid = syscall(SYS_gettid) };
    prctl(PR_GET_NAME, note.name);
    errno = saved_errno;
    put_base(cursor, ticks);
    memcpy(put_head(cursor, kymo_record_head(KYMO_RECORD_NOTE, kind, THREAD_NOTE_WORDS), ticks),
           &note, sizeof(note));
}

static void take_seat(void)
{
    uint32_t number;
    struct seat *seat = kymo_seat_take(&number), *none = NULL;
    if (!seat)
        return;
    seat->number = number;
    /* A signal handler may have taken one meanwhile. */
    if (!atomic_compare_exchange_strong(&own_seat, &none, seat))
        kymo_seat_leave(number);
    int saved_errno = errno;
    if (atomic_load(&has_exit_key))
        pthread_setspecific(exit_key, own_seat);
    errno = saved_errno;
}

/* The key is read after the seat is taken: an unload either counts the seat, or is seen here. */
static uint64_t seated_key(void)
{
    if (!own_seat && kymo_sdk_key())
        take_seat();
    return kymo_sdk_key();
}

bool kymo_writer_enter(void)
{
    return seated_key() && own_seat;
}

__attribute__((noinline)) static bool open_slowly(uint32_t head, struct kymo_slot *slot)
{
    uint64_t key = seated_key();
    if (!key)
        return false;
    struct seat *seat = own_seat;
    if (!seat) {
        atomic_fetch_add_explicit(&kymo_sdk.control->lost, 1, memory_order_relaxed);
        return false;
    }
    struct kymo_cursor_ *cursor = &kymo_cursor_;
    if (!kymo_cursor_enter_(cursor) && !kymo_cursor_enter_(cursor = &seat->handler_cursor)) {
        count_loss();
        return false;
    }
    struct writer *writer = &seat->writers[cursor != &kymo_cursor_];
    if (writer->key != key)
        join_recording(cursor, writer, key);

    uint64_t ticks = read_ticks(writer);
    uint32_t words = PREAMBLE_WORDS + 1 + kymo_record_payload_words(head);
    if (cursor->used + words > cursor->capacity && !next_chunk(cursor, writer, words, ticks)) {
        drop(cursor, writer, kymo_record_kind(head));
        kymo_cursor_leave_(cursor);
        return false;
    }
    if (!writer->introduced) {
        put_thread(cursor, KYMO_NOTE_THREAD, ticks);
        writer->introduced = true;
        cursor->key = writer->uses_counter ? key : 0;
    } else if (ticks - cursor->base > UINT32_MAX) {
        put_base(cursor, ticks);
    }
    *slot = (struct kymo_slot){ (uint8_t *)put_head(cursor, head, ticks), cursor };
    return true;
}

bool kymo_slot_open(uint32_t head, struct kymo_slot *slot)
{
    const struct kymo_gate_ *gate = KYMO_LOAD_(kymo_gate_);
    uint32_t recording = KYMO_LOAD_(gate->recording);
    uint64_t ticks;
    if (!recording || !kymo_cursor_ready_(gate, recording, kymo_record_payload_words(head), &ticks))
        return open_slowly(head, slot);
    *slot = (struct kymo_slot){ (uint8_t *)put_head(&kymo_cursor_, head, ticks), &kymo_cursor_ };
    return true;
}

void kymo_slot_commit(const struct kymo_slot *slot)
{
    kymo_cursor_publish_(slot->cursor);
    kymo_cursor_leave_(slot->cursor);
}

/* Leaves the cursor busy. */
static void retire(struct kymo_cursor_ *cursor, struct writer *writer)
{
    /* A cursor is still busy if a handler left it by longjmp or pthread_exit. */
    bool is_sound =
        kymo_cursor_enter_(cursor) && writer->introduced && writer->key == kymo_sdk_key();
    uint64_t ticks = is_sound ? read_ticks(writer) : 0;
    bool has_room = is_sound && (cursor->used + PREAMBLE_WORDS <= cursor->capacity ||
                                 next_chunk(cursor, writer, PREAMBLE_WORDS, ticks));
    if (has_room) {
        put_thread(cursor, KYMO_NOTE_EXIT, ticks);
        kymo_cursor_publish_(cursor);
    }
    if (!has_room || !park(cursor, writer))
        abandon(writer);
    *writer = (struct writer){ 0 };
    cursor->key = 0;
}

/* In this order, a signal handler finds either a whole seat or none. */
static void thread_exits(void *value)
{
    struct seat *seat = value;
    retire(&kymo_cursor_, &seat->writers[0]);
    own_seat = NULL;
    retire(&seat->handler_cursor, &seat->writers[1]);
    kymo_cursor_leave_(&seat->handler_cursor);
    kymo_seat_leave(seat->number);
    kymo_cursor_leave_(&kymo_cursor_);
}

void kymo_writers_load(void)
{
    atomic_store(&has_exit_key, pthread_key_create(&exit_key, thread_exits) == 0);
}

bool kymo_writers_unload(void)
{
    if (atomic_exchange(&has_exit_key, false))
        pthread_key_delete(exit_key);
    return kymo_seats_taken() == (own_seat != NULL);
}

void kymo_writers_forget_others(void)
{
    const struct seat *seat = own_seat;
    kymo_seats_keep_only(seat ? seat->number : UINT32_MAX);
}

void kymo_writers_reset(void)
{
    for (size_t i = 0; i < PARKING_PLACES; i++)
        if (atomic_load(&parking[i].state) != PARKING_EMPTY)
            atomic_store(&parking[i].state, PARKING_EMPTY);
    atomic_store(&searches[0], 0);
    atomic_store(&searches[1], 0);
    atomic_store(&pages_used, 0);
    atomic_store(&holders, 0);
}
