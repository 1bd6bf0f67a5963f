/*
 * libkymo, while a recorder writes whatever it likes to the shared memory. Whatever it finds there,
 * each call must return, keep errno, and write nowhere else. The input's fields are steps.
 */
#include <pthread.h>
#include <sys/mman.h>

#include "fuzz/support/fuzz.h"
#include "sdk/sdk.h"

enum step {
    POKE = 1,  /* 1: offset, 2: bytes */
    FILL,      /* 1: first page, 2: pages, 3: their word */
    CALL,      /* 1: which, 2: text, 3: repeats, 4: the text's length if longer */
    THREAD,    /* the steps of another thread */
    RECORDING, /* 1: its id */
};

#define CALLS_MAX 2000

static size_t calls;
static struct kymo_site_ sites[2];

FUZZ_REPLACE(kymo_socket_connect);
FUZZ_REPLACE(kymo_socket_ring);
FUZZ_REPLACE(mremap);

/* Leaves 64 GiB that fault after the memory that libkymo maps, and as much before it. */
void *fake_mremap(void *old, size_t old_size, size_t size, int flags, ...)
{
    const size_t margin = (size_t)64 << 30;
    uint8_t *room = mmap(NULL, size + 2 * margin, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(room != MAP_FAILED);
    return real_mremap(old, old_size, size, flags | MREMAP_FIXED, room + margin);
}

/* No recorder is in reach, least of all one that the input names. */
int fake_kymo_socket_connect(KYMO_UNUSED enum kymo_socket which, KYMO_UNUSED uint32_t number)
{
    errno = ECONNREFUSED;
    return -1;
}

bool fake_kymo_socket_ring(uint32_t recorder)
{
    errno = ECONNREFUSED;
    return recorder;
}

static void call(uint64_t which, const char *text)
{
    struct kymo_arg args[KYMO_ARGS_MAX + 1];
    size_t count = which / 16 % (KYMO_COUNT(args) + 1);
    for (size_t i = 0; i < count; i++)
        args[i] = kymo_text_((uint32_t)(KYMO_ARG_STRING + i % 3), text, text, SIZE_MAX);
    enum kymo_event_kind kind = which % 8;
    errno = EDOM;
    if (which % 16 < 8)
        kymo_event(kind, text, text, args, count);
    else if (which % 16 < 10 && kymo_site_choose_(&sites[which % 2], text))
        kymo_site_write_(&sites[which % 2], KYMO_EVENT_BEGIN, text, text, args, count);
    else if (which % 16 == 10)
        kymo_trigger(text);
    else if (which % 16 == 11)
        kymo_counter(NULL, text, 1);
    else if (which % 16 == 12)
        kymo_pause();
    else
        kymo_end();
    CHECK(errno == EDOM);
}

static void repeat_call(const struct kymo_wire_field *at)
{
    size_t length = KYMO_MAX(kymo_cursor_left(&at[2].bytes), at[4].value % 8192);
    KYMO_AUTO_FREE char *text = calloc(1, length + 1);
    CHECK(text);
    memset(text, 0x80, length);
    fuzz_poke(text, length + 1, 0, at[2].bytes);
    for (uint64_t i = 0; i <= at[3].value && calls < CALLS_MAX; i++, calls++)
        call(at[1].value, text);
}

static void run_thread(struct kymo_cursor steps);

static void *run_steps(void *steps)
{
    struct kymo_control *control = kymo_sdk.control;
    KYMO_WIRE_FOREACH(step, steps) {
        struct kymo_wire_message fields = kymo_wire_parse(step.bytes);
        const struct kymo_wire_field *at = fields.at;
        if (step.number == POKE)
            fuzz_poke(kymo_sdk.whole, KYMO_SHM_SIZE, at[1].value, at[2].bytes);
        for (uint64_t i = at[1].value;
             step.number == FILL && i < KYMO_SHM_PAGES && i - at[1].value < at[2].value; i++)
            memcpy(kymo_sdk_pages().start + i * KYMO_SHM_PAGE_SIZE, &at[3].value, sizeof(uint32_t));
        if (step.number == RECORDING)
            control->recording = (uint32_t)at[1].value;
        /* The CPU's counter would make the run differ each time. */
        control->settings.tick_source = KYMO_TICKS_BOOTTIME;
        if (step.number == CALL)
            repeat_call(at);
        if (step.number == THREAD && (calls += 50) < CALLS_MAX)
            run_thread(step.bytes);
    }
    return NULL;
}

static void run_thread(struct kymo_cursor steps)
{
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, run_steps, &steps) == 0 && pthread_join(thread, NULL) == 0);
}

void fuzz_one(struct kymo_cursor input)
{
    CHECK(kymo_sdk_map() && madvise(kymo_sdk.whole, KYMO_SHM_SIZE, MADV_REMOVE) == 0);
    kymo_sdk.control->recording = kymo_sdk.control->settings.recorder = 2;
    kymo_writers_reset();
    memset(sites, 0, sizeof(sites));
    calls = 0;
    run_thread(input);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
