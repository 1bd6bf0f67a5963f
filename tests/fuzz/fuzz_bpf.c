/*
 * The records of the BPF programs, through `sched` and `waits` and into a trace. A probe that loads
 * nothing stands in for the kernel's. Only what the programs fix is kept in range: a record's kind
 * and sizes, and the kernel's clock. The input's fields are steps.
 */
#include <bpf/bpf.h>
#include <bpf/libbpf.h>
#include <sys/mman.h>

#include "base/array.h"
#include "fuzz/support/stage.h"
#include "sources/bpf/probe.h"
#include "sources/bpf/sched.h"
#include "sources/bpf/waits/source.h"
#include "sources/perf/tracker.h"

enum step {
    EVENT = 1, /* 1: CPU, 2: kind, 3: time, 4: tid, 5: name, 6: priority, 7: detail, 8: repeats */
    /* 1: kind, 2: pid, 3: tid, 4: waker, 5: blocked, 6: woken, 7: place, 8: waker's, 9: copy */
    WAIT,
    FLUSH, /* 1: evictions */
    WATCH,
    RESUME,
};

#define CPUS 2
#define RECORDS 256
#define RING_BYTES (sizeof(struct kymo_bpf_ring) + RECORDS * sizeof(struct kymo_bpf_event))

static struct kymo_bpf_settings settings = { .ring_records = RECORDS };
static int rings_fd;
static KYMO_ARRAY(struct kymo_cursor) waits;
static struct kymo_image_cache *cache;
static struct kymo_space *space;

struct ring_buffer {
    ring_buffer_sample_fn take;
    void *context;
    size_t taken;
};

/* 1: pc, 2: sp, 3: fp, 4: the kernel's frames */
static struct kymo_bpf_place place_of(struct kymo_cursor fields)
{
    struct kymo_wire_message from = kymo_wire_parse(fields);
    struct kymo_bpf_place place = { .pc = from.at[1].value,
                                    .sp = from.at[2].value,
                                    .fp = from.at[3].value };
    place.depth = KYMO_MIN(kymo_cursor_left(&from.at[4].bytes) / 8, KYMO_BPF_KERNEL_DEPTH);
    fuzz_poke(place.kernel, sizeof(place.kernel), 0, from.at[4].bytes);
    return place;
}

static int give_wait(const struct ring_buffer *ring, const struct kymo_wire_field *at)
{
    size_t copy_size = kymo_cursor_left(&at[9].bytes);
    KYMO_AUTO_FREE struct kymo_bpf_wait *wait = malloc(sizeof(*wait) + copy_size);
    CHECK(wait);
    *wait = (struct kymo_bpf_wait){
        .kind = at[1].value % KYMO_BPF_BLOCKED,
        .uninterruptible = at[1].value >= KYMO_BPF_BLOCKED,
        .copy_size = (uint32_t)copy_size,
        .pid = (pid_t)at[2].value,
        .tid = (pid_t)at[3].value,
        .waker_pid = (pid_t)at[4].value,
        .waker_tid = (pid_t)at[4].value,
        .blocked_ns = at[5].value,
        .woken_ns = at[6].value,
        .place = place_of(at[7].bytes),
        .waker_place = place_of(at[8].bytes),
    };
    if (copy_size)
        memcpy(wait->copy, at[9].bytes.at, copy_size);
    return ring->take(ring->context, wait, sizeof(*wait) + copy_size);
}

struct ring_buffer *ring_buffer__new(KYMO_UNUSED int map_fd, ring_buffer_sample_fn sample_cb,
                                     void *ctx, KYMO_UNUSED const struct ring_buffer_opts *opts)
{
    struct ring_buffer *ring = malloc(sizeof(*ring));
    CHECK(ring);
    *ring = (struct ring_buffer){ sample_cb, ctx, 0 };
    return ring;
}

/* The bell of `sched` gets the waits too, and ignores them. */
int ring_buffer__consume(struct ring_buffer *rb)
{
    while (rb->taken < waits.count)
        if (give_wait(rb, kymo_wire_parse(waits.items[rb->taken++]).at))
            return -1;
    return 0;
}

void ring_buffer__free(struct ring_buffer *rb)
{
    free(rb);
}

FUZZ_REPLACE(kymo_source_watch);

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
/* clang-format off */
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter) */
int bpf_map_update_elem(int fd, const void *key, const void *value, __u64 flags) { return 0; }
int bpf_map_lookup_elem(int fd, const void *key, void *value) { return 0; }
struct kymo_error *fake_kymo_source_watch(struct kymo_source *source, int fd) { return NULL; }

struct kymo_error *kymo_probe_create(struct kymo_recorder *recorder, enum kymo_probe_user user,
                                     unsigned expected, struct kymo_probe **out) { return NULL; }
void kymo_probe_destroy(struct kymo_probe *probe, enum kymo_probe_user user) {}
struct kymo_error *kymo_probe_attach(struct kymo_probe *probe,
                                     enum kymo_probe_user user) { return NULL; }
void kymo_probe_detach(struct kymo_probe *probe, enum kymo_probe_user user) {}
const struct kymo_bpf_settings *kymo_probe_settings(const struct kymo_probe *probe)
{ return &settings; }
unsigned kymo_probe_cpus(const struct kymo_probe *probe) { return CPUS; }
void kymo_probe_note_new_cpus(const struct kymo_probe *probe) {}
int kymo_probe_map(const struct kymo_probe *probe, const char *name) { return rings_fd; }
struct kymo_error *kymo_probe_iterate(struct kymo_probe *probe, const char *program,
                                      struct kymo_buffer *out) { return NULL; }
uint64_t kymo_probe_skips(const struct kymo_probe *probe, const char *program) { return 0; }

struct kymo_error *kymo_tracker_create(struct kymo_recorder *recorder,
                                       struct kymo_tracker **out) { return NULL; }
struct kymo_error *kymo_tracker_start(struct kymo_tracker *tracker,
                                      struct kymo_source *source) { return NULL; }
void kymo_tracker_drain(struct kymo_tracker *tracker, struct kymo_drain *drain) {}
void kymo_tracker_reduce(struct kymo_tracker *tracker, enum kymo_flush flush) {}
void kymo_tracker_destroy(struct kymo_tracker *tracker, struct kymo_source *source) {}
struct kymo_space *kymo_tracker_space(struct kymo_tracker *tracker, pid_t pid,
                                      uint64_t time_ns) { return space; }
struct kymo_image_cache *kymo_tracker_cache(struct kymo_tracker *tracker) { return cache; }
/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */
/* clang-format on */
#pragma GCC diagnostic pop

static void give_event(uint8_t *rings, const struct kymo_wire_field *at)
{
    struct kymo_bpf_ring *ring = (void *)(rings + at[1].value % CPUS * RING_BYTES);
    struct kymo_bpf_event event = {
        .kind = at[2].value % (KYMO_BPF_WAKING_BY_SOFTIRQ + 1),
        .time_ns = at[3].value & INT64_MAX,
        .tid = (pid_t)at[4].value,
        .priority = (uint8_t)at[6].value,
        .detail = (uint16_t)at[7].value,
    };
    fuzz_poke(event.name, sizeof(event.name), 0, at[5].bytes);
    for (uint64_t i = 0; i <= at[8].value % RECORDS; i++) {
        if (ring->head - ring->tail < RECORDS)
            ring->events[ring->head++ % RECORDS] = event;
        else
            ring->lost++;
    }
}

void fuzz_one(struct kymo_cursor input)
{
    static const char *const rules[] = { "runnable=1ms", "blocked=run:1ms", "busy=run:1ms", NULL };
    struct kymo_wire_message options = kymo_wire_parse(input);
    FUZZ_AUTO_FILE struct fuzz_file file = fuzz_file_create((struct kymo_cursor){ 0 });
    CHECK(ftruncate(rings_fd = file.fd, CPUS * RING_BYTES) == 0);
    uint8_t *rings = mmap(NULL, CPUS * RING_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file.fd, 0);
    CHECK_OK(kymo_image_cache_create(NULL, &cache));
    CHECK(rings != MAP_FAILED && (space = kymo_space_create(cache, 0, geteuid())));
    settings.has_resume = options.at[RESUME].value != 0;
    waits.count = 0;

    struct fuzz_stage stage;
    struct kymo_source *sources[2];
    fuzz_stage_init(&stage, options.at[WATCH].value ? rules : NULL);
    CHECK_OK(kymo_bpf_sched_create(stage.recorder, true, &sources[0]));
    CHECK_OK(kymo_waits_create(stage.recorder, KYMO_MILLISECOND, &sources[1]));
    for (size_t i = 0; i < KYMO_COUNT(sources); i++)
        fuzz_stage_add(&stage, sources[i]);
    fuzz_stage_start(&stage);
    KYMO_WIRE_FOREACH(step, &input) {
        if (step.number == EVENT)
            give_event(rings, kymo_wire_parse(step.bytes).at);
        if (step.number == WAIT)
            CHECK(KYMO_ARRAY_PUSH(&waits, step.bytes));
        if (step.number == FLUSH) {
            stage.evictions = kymo_wire_parse(step.bytes).at[1].value;
            fuzz_stage_flush(&stage, KYMO_FLUSH_TICK);
        }
    }
    fuzz_stage_finish(&stage);
    kymo_space_destroy(space);
    kymo_image_cache_destroy(cache);
    munmap(rings, CPUS * RING_BYTES);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
