/*
 * The records in live perf rings, through the `stacks` source and perf's back end of `sched`, and
 * into a trace. Rings on the heap and a monitor with no events stand in for the kernel's.
 *
 * Each field of the input is a step. The numbers from 1 add records (support/perf_records.h) to
 * each ring in turn: two for samples, two for mappings and two for switches.
 */
#include "fuzz/support/perf_records.h"
#include "fuzz/support/stage.h"
#include "sources/perf/monitor.h"
#include "sources/perf/output.h"
#include "sources/perf/stacks.h"
#include "sources/perf/switches.h"

enum {
    RINGS = 6,
    FLUSH, /* the value is evictions */
    PAUSE,
    WATCH,
    RING_BYTES = 2048,
};

static struct perf_event_mmap_page *rings[RINGS];
static size_t ring_count;

FUZZ_REPLACE(kymo_perf_event_check);
FUZZ_REPLACE(kymo_perf_output_init);
FUZZ_REPLACE(kymo_perf_output_deinit);
FUZZ_REPLACE(kymo_perf_output_allowance);
FUZZ_REPLACE(kymo_source_watch);

struct kymo_error *fake_kymo_perf_event_check(KYMO_UNUSED struct kymo_perf_event *event,
                                              KYMO_UNUSED enum kymo_target_kind kind)
{
    return NULL;
}

struct kymo_error *fake_kymo_perf_output_init(struct kymo_perf_output *output, unsigned cpu,
                                              KYMO_UNUSED size_t size, KYMO_UNUSED size_t wake)
{
    if (ring_count == RINGS)
        return kymo_error_format(KYMO_ERROR_LIMIT, "no more rings");
    struct perf_event_mmap_page *control = calloc(1, sizeof(*control) + RING_BYTES);
    CHECK(control);
    control->data_offset = sizeof(*control);
    control->data_size = RING_BYTES;
    control->data_head = control->data_tail = RING_BYTES - 64;
    *output = (struct kymo_perf_output){ .fd = -1, .cpu = cpu };
    kymo_perf_ring_init(&output->ring, rings[ring_count++] = control);
    return NULL;
}

void fake_kymo_perf_output_deinit(struct kymo_perf_output *output)
{
    free(output->ring.control);
}

size_t fake_kymo_perf_output_allowance(void)
{
    return SIZE_MAX;
}

struct kymo_error *fake_kymo_source_watch(KYMO_UNUSED struct kymo_source *source,
                                          KYMO_UNUSED int fd)
{
    return NULL;
}

struct kymo_monitor {
    struct kymo_family family;
    struct kymo_cpus cpus;
};

struct kymo_error *kymo_monitor_create(KYMO_UNUSED const struct kymo_monitor_config *config,
                                       struct kymo_monitor **out)
{
    CHECK((*out = calloc(1, sizeof(**out))) && kymo_cpus_parse("0-1", &(*out)->cpus));
    (*out)->family.enabled = true;
    return NULL;
}

void kymo_monitor_destroy(struct kymo_monitor *monitor)
{
    free(monitor);
}

const struct kymo_cpus *kymo_monitor_cpus(const struct kymo_monitor *monitor)
{
    return &monitor->cpus;
}

const struct kymo_family *kymo_monitor_family(const struct kymo_monitor *monitor)
{
    return &monitor->family;
}

void kymo_monitor_set_enabled(struct kymo_monitor *monitor, bool enabled)
{
    monitor->family.enabled = enabled;
}

void kymo_monitor_read(KYMO_UNUSED struct kymo_monitor *monitor, struct kymo_count *totals)
{
    *totals = (struct kymo_count){ .lost = 2 };
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
/* clang-format off */
/* NOLINTBEGIN(misc-unused-parameters) */
struct kymo_error *kymo_monitor_start(struct kymo_monitor *monitor) { return NULL; }
const char *kymo_monitor_caveat(struct kymo_monitor *monitor) { return NULL; }
pid_t kymo_monitor_thread(const struct kymo_monitor *monitor, size_t member) { return 0; }
void kymo_monitor_set_output(struct kymo_monitor *monitor, unsigned cpu, int fd) {}
void kymo_monitor_redirect(struct kymo_monitor *monitor, uint64_t deadline_ns) {}
void kymo_monitor_tick(struct kymo_monitor *monitor) {}
void kymo_monitor_close(struct kymo_monitor *monitor) {}
/* NOLINTEND(misc-unused-parameters) */
/* clang-format on */
#pragma GCC diagnostic pop

static void write_records(struct perf_event_mmap_page *ring, struct kymo_cursor message)
{
    KYMO_AUTO_BUFFER struct kymo_buffer bytes = { 0 };
    fuzz_perf_append(&bytes, message);
    for (size_t i = 0; i < bytes.size && ring->data_head - ring->data_tail < RING_BYTES; i++)
        ((uint8_t *)(ring + 1))[ring->data_head++ % RING_BYTES] = bytes.data[i];
}

void fuzz_one(struct kymo_cursor input)
{
    static const char *const rules[] = { "runnable=1ms", "blocked=run:1ms", NULL };
    struct kymo_source *stacks = NULL, *switches = NULL;
    struct fuzz_stage stage;
    ring_count = 0;
    fuzz_stage_init(&stage, kymo_wire_parse(input).at[WATCH].value ? rules : NULL);
    CHECK_OK(kymo_stacks_create(stage.recorder, &(struct kymo_stacks_options){ 0 }, &stacks));
    CHECK_OK(kymo_perf_sched_create(stage.recorder, &switches));
    CHECK(ring_count == RINGS);
    fuzz_stage_add(&stage, stacks);
    fuzz_stage_add(&stage, switches);
    fuzz_stage_start(&stage);
    KYMO_WIRE_FOREACH(step, &input) {
        if (step.number <= RINGS)
            write_records(rings[step.number - 1], step.bytes);
        if (step.number == PAUSE)
            kymo_recorder_pause(stage.recorder, step.value & 1, step.value);
        if (step.number == FLUSH) {
            stage.evictions = step.value;
            fuzz_stage_flush(&stage, KYMO_FLUSH_TICK);
        }
    }
    fuzz_stage_finish(&stage);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
