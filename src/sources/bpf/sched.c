#include "sources/bpf/sched.h"

#include <bpf/libbpf.h>
#include <sys/mman.h>

#include "base/page_pool.h"
#include "base/proc.h"
#include "sources/bpf/probe.h"
#include "sources/sched/builder.h"

/* A page of the pool holds events of one CPU, up to a KYMO_BPF_END if it is not full. */
#define PAGE_EVENTS ((size_t)128)
#define POOL_LIMIT (24 * KYMO_MIB)
#define RETRY_NS (5 * KYMO_MILLISECOND)

/* The kernel's state bits that are not reported as they are. */
#define STATE_REPORTED 0x7f
#define STATE_IDLE 0x402
#define STATE_AS_UNINTERRUPTIBLE 0x9000 /* on a real-time lock, or frozen */

/* What the loop thread knows of a CPU. */
struct cpu {
    struct kymo_bpf_event current;
    uint64_t lost; /* as much of the ring's count as has been reported */
};

struct sched {
    struct kymo_source source;
    struct kymo_probe *probe;
    struct kymo_sched_builder *builder;
    struct kymo_page_pool *pool;
    struct ring_buffer *bell;
    uint8_t *rings;
    size_t ring_size, ring_records;
    unsigned cpu_count;
    struct cpu *cpus;
    uint64_t skips;
    _Atomic uint64_t complete_ns;
};

static struct kymo_bpf_ring *ring_of(const struct sched *sched, unsigned cpu)
{
    return (struct kymo_bpf_ring *)(sched->rings + cpu * sched->ring_size);
}

/* False if the pool is full. The rest then stays in the ring, where loss is counted exactly. */
static bool drain_ring(struct sched *sched, unsigned cpu)
{
    struct kymo_bpf_ring *ring = ring_of(sched, cpu);
    /* Pairs with ring_advance() in the programs: the records before `head` are written. */
    uint64_t head = __atomic_load_n(&ring->head, __ATOMIC_ACQUIRE);
    for (uint64_t tail = ring->tail; tail < head;) {
        size_t first = tail & (sched->ring_records - 1);
        size_t count = KYMO_MIN(head - tail, sched->ring_records - first);
        struct kymo_page_run run = kymo_page_pool_reserve(sched->pool);
        count = KYMO_MIN(count, run.count * PAGE_EVENTS);

        struct kymo_bpf_event *events = (struct kymo_bpf_event *)run.pages;
        memcpy(events, &ring->events[first], count * sizeof(*events));
        if (count % PAGE_EVENTS)
            events[count].kind = KYMO_BPF_END;
        size_t pages = (count + PAGE_EVENTS - 1) / PAGE_EVENTS;
        for (size_t i = 0; i < pages; i++)
            run.labels[i] = (struct kymo_page_label){ .stream = cpu };
        if (!kymo_page_pool_fill(sched->pool, pages))
            return false;
        tail += count;
        /* Pairs with ring_enter() in the programs: these records may now be overwritten. */
        __atomic_store_n(&ring->tail, tail, __ATOMIC_RELEASE);
    }
    return true;
}

static void sched_drain(struct kymo_source *source, struct kymo_drain *drain)
{
    struct sched *sched = (struct sched *)source;
    ring_buffer__consume(sched->bell);
    bool emptied = true;
    for (unsigned cpu = 0; cpu < sched->cpu_count; cpu++)
        emptied &= drain_ring(sched, cpu);
    drain->reduce |= kymo_page_pool_commit(sched->pool);
    if (drain->flush)
        kymo_page_pool_trim(sched->pool);
    /* Pairs with the acquire in sched_reduce(): the pages up to this time have been committed. */
    if (emptied)
        atomic_store_explicit(&sched->complete_ns, drain->now_ns, memory_order_release);
    else
        drain->wait_ns = RETRY_NS;
}

/* As the kernel reports a state to ftrace: only its highest bit. */
static inline uint32_t reported_state(uint32_t bits)
{
    if (KYMO_LIKELY(bits <= KYMO_TASK_UNINTERRUPTIBLE))
        return bits;
    if (bits & STATE_AS_UNINTERRUPTIBLE)
        return KYMO_TASK_UNINTERRUPTIBLE;
    if ((bits & STATE_IDLE) == STATE_IDLE)
        return KYMO_TASK_IDLE;
    bits &= STATE_REPORTED;
    return bits ? 1U << (31 - __builtin_clz(bits)) : KYMO_TASK_RUNNABLE;
}

static inline struct kymo_task task_of(const struct kymo_bpf_event *event)
{
    return (struct kymo_task){ event->tid, event->priority - 1, (const char *)event->name };
}

static void lose_up_to(struct sched *sched, unsigned cpu, uint64_t total, uint64_t time_ns)
{
    kymo_sched_builder_lose(sched->builder, cpu, time_ns, total - sched->cpus[cpu].lost);
    sched->cpus[cpu].lost = total;
}

/* Takes events up to `end`, or to the first record that is none, and returns where it stopped. */
static const struct kymo_bpf_event *reduce_events(struct sched *sched, unsigned cpu,
                                                  const struct kymo_bpf_event *event,
                                                  const struct kymo_bpf_event *end,
                                                  uint64_t offset_ns)
{
    struct kymo_sched_builder *builder = sched->builder;
    const struct kymo_bpf_event *current = &sched->cpus[cpu].current;
    for (; event < end && event->kind > KYMO_BPF_CURRENT; event++) {
        uint64_t time_ns = event->time_ns + offset_ns;
        if (event->kind >= KYMO_BPF_WAKING_BY_TASK) {
            kymo_sched_builder_waking(
                builder, cpu,
                &(struct kymo_waking){ time_ns, task_of(event), current->tid, event->detail,
                                       event->kind - KYMO_BPF_WAKING_BY_TASK });
            continue;
        }
        uint32_t state =
            event->kind == KYMO_BPF_SWITCH ? reported_state(event->detail) : KYMO_TASK_PREEMPTED;
        kymo_sched_builder_switch(
            builder, cpu,
            &(struct kymo_switch){ time_ns, task_of(current), task_of(event), state });
        current = event;
    }
    sched->cpus[cpu].current = *current;
    return event;
}

static void reduce_page(struct sched *sched, unsigned cpu, const struct kymo_bpf_event *event,
                        uint64_t offset_ns)
{
    struct kymo_bpf_event *current = &sched->cpus[cpu].current;
    const struct kymo_bpf_event *end = event + PAGE_EVENTS;
    while (event < end && event->kind != KYMO_BPF_END) {
        if (event->kind == KYMO_BPF_CURRENT) {
            *current = *event++;
            continue;
        }
        if (current->kind == KYMO_BPF_CURRENT && current->detail) {
            lose_up_to(sched, cpu, current->time_ns, event->time_ns + offset_ns);
            current->detail = 0;
        }
        event = reduce_events(sched, cpu, event, end, offset_ns);
    }
}

_Static_assert(KYMO_BPF_END < KYMO_BPF_CURRENT && KYMO_BPF_CURRENT + 1 == KYMO_BPF_SWITCH,
               "events come after the other kinds");
_Static_assert(KYMO_BPF_WAKING_BY_HARDIRQ - KYMO_BPF_WAKING_BY_TASK == KYMO_WAKING_BY_HARDIRQ &&
                   KYMO_BPF_WAKING_BY_SOFTIRQ - KYMO_BPF_WAKING_BY_TASK == KYMO_WAKING_BY_SOFTIRQ,
               "the kinds of waking are in the builder's order");

static void reduce_pool(struct sched *sched)
{
    uint64_t offset_ns = (uint64_t)kymo_namespaces()->boottime_offset_ns;
    struct kymo_page_block *blocks = kymo_page_pool_take(sched->pool);
    for (const struct kymo_page_block *block = blocks; block; block = block->next)
        for (size_t i = 0; i < block->count; i++)
            reduce_page(sched, block->labels[i].stream,
                        (const struct kymo_bpf_event *)block->pages + i * PAGE_EVENTS, offset_ns);
    if (blocks)
        kymo_page_pool_release(sched->pool, blocks);
}

/* The drain thread has ended. Takes what a full pool held back, and loss that no event followed. */
static void reduce_rest(struct sched *sched, uint64_t time_ns)
{
    for (unsigned cpu = 0; cpu < sched->cpu_count; cpu++) {
        drain_ring(sched, cpu);
        kymo_page_pool_commit(sched->pool);
        reduce_pool(sched);
        uint64_t total = __atomic_load_n(&ring_of(sched, cpu)->lost, __ATOMIC_RELAXED);
        if (total > sched->cpus[cpu].lost)
            lose_up_to(sched, cpu, total, time_ns);
    }
}

/* A thread that wakes itself has interrupts on, and the kernel skips a waking by one of those. */
static void count_skips(struct sched *sched)
{
    uint64_t skips = kymo_probe_skips(sched->probe, "kymo_waking") +
                     kymo_probe_skips(sched->probe, "kymo_switch");
    if (skips > sched->skips) {
        kymo_source_lose(&sched->source, skips - sched->skips);
        sched->skips = skips;
    }
}

static void sched_reduce(struct kymo_source *source, enum kymo_flush flush)
{
    struct sched *sched = (struct sched *)source;
    /* Pairs with the release in sched_drain(). */
    uint64_t complete_ns = atomic_load_explicit(&sched->complete_ns, memory_order_acquire);
    reduce_pool(sched);
    if (flush == KYMO_FLUSH_FINAL)
        reduce_rest(sched, complete_ns);
    if (flush)
        count_skips(sched);
    if (flush >= KYMO_FLUSH_SNAPSHOT)
        kymo_probe_note_new_cpus(sched->probe);
    kymo_sched_builder_flush(sched->builder, flush, complete_ns);
}

static struct kymo_error *sched_start(struct kymo_source *source)
{
    struct sched *sched = (struct sched *)source;
    struct kymo_error *err = kymo_source_watch(source, kymo_probe_map(sched->probe, "bell"));
    err = err ?: kymo_probe_attach(sched->probe, KYMO_PROBE_SCHED);
    if (!err)
        kymo_sched_builder_start(sched->builder);
    return err;
}

static void sched_stop(struct kymo_source *source)
{
    kymo_probe_detach(((struct sched *)source)->probe, KYMO_PROBE_SCHED);
}

static void sched_destroy(struct kymo_source *source)
{
    struct sched *sched = (struct sched *)source;
    if (sched->bell)
        kymo_source_unwatch(source, kymo_probe_map(sched->probe, "bell"));
    ring_buffer__free(sched->bell);
    if (sched->rings)
        munmap(sched->rings, sched->cpu_count * sched->ring_size);
    kymo_probe_destroy(sched->probe, KYMO_PROBE_SCHED);
    kymo_page_pool_destroy(sched->pool);
    kymo_sched_builder_destroy(sched->builder);
    free(sched->cpus);
    free(sched);
}

static const struct kymo_source_type sched_type = {
    .name = "sched",
    .start = sched_start,
    .drain = sched_drain,
    .reduce = sched_reduce,
    .stop = sched_stop,
    .destroy = sched_destroy,
};

static int ignore_ringing(KYMO_UNUSED void *context, KYMO_UNUSED void *data,
                          KYMO_UNUSED size_t size)
{
    return 0;
}

static struct kymo_error *map_rings(struct sched *sched)
{
    sched->cpu_count = kymo_probe_cpus(sched->probe);
    sched->ring_records = kymo_probe_settings(sched->probe)->ring_records;
    sched->ring_size =
        sizeof(struct kymo_bpf_ring) + sched->ring_records * sizeof(struct kymo_bpf_event);
    sched->cpus = calloc(sched->cpu_count, sizeof(*sched->cpus));
    if (!sched->cpus)
        return kymo_error_no_memory();

    void *rings = mmap(NULL, sched->cpu_count * sched->ring_size, PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_POPULATE, kymo_probe_map(sched->probe, "rings"), 0);
    if (rings != MAP_FAILED) {
        sched->rings = rings;
        sched->bell =
            ring_buffer__new(kymo_probe_map(sched->probe, "bell"), ignore_ringing, NULL, NULL);
    }
    return sched->bell ? NULL : kymo_error_from_errno(errno, "cannot map the BPF rings");
}

struct kymo_error *kymo_bpf_sched_create(struct kymo_recorder *recorder, bool waits_follows,
                                         struct kymo_source **out)
{
    struct sched *sched = calloc(1, sizeof(*sched));
    if (!sched)
        return kymo_error_no_memory();
    sched->source = (struct kymo_source){ .type = &sched_type, .recorder = recorder };
    struct kymo_error *err = kymo_probe_create(recorder, KYMO_PROBE_SCHED,
                                               waits_follows ? KYMO_PROBE_WAITS : 0, &sched->probe);
    err = err ?: map_rings(sched);
    err = err
              ?: kymo_page_pool_create(PAGE_EVENTS * sizeof(struct kymo_bpf_event), POOL_LIMIT,
                                       &sched->pool);
    if (!err && kymo_recorder_is_watching(recorder))
        kymo_page_pool_use_heap(sched->pool);
    err = err ?: kymo_sched_builder_create(&sched->source, true, &sched->builder);
    if (err)
        sched_destroy(&sched->source);
    else
        *out = &sched->source;
    return err;
}
