/*
 * A Perfetto producer's shared memory and commits, through to a trace: its chunks are assembled,
 * linked, watched for slow spans and encoded. The input is a message with a field for each step.
 */
#include <event2/event.h>

#include "fuzz/support/fuzz.h"
#include "recorder/output.h"
#include "sources/perfetto/inlet.h"
#include "sources/perfetto/link.h"
#include "sources/perfetto/packet.h"
#include "sources/perfetto/slow.h"

enum {
    PAGE_BYTES = 4096,
    PAGES = 4,
    BUFFER = 1,
    USER = 1234,
    PID = 1 << 23, /* which no process here can have */
};

enum step {
    STEP_STORE = 1, /* {1: offset, 2: bytes} */
    STEP_CHUNK,     /* see write_chunk() */
    STEP_COMMIT,    /* a CommitDataRequest */
    STEP_SCRAPE,
    STEP_ADD_WRITER,
    STEP_REMOVE_WRITER,
};

struct scene {
    struct kymo_inlet inlet;
    struct kymo_route route;
    struct kymo_packet_stats stats;
    struct kymo_linker *linker;
    struct kymo_slow_packets *slow;
    struct kymo_output output;
};

static void publish(struct kymo_route *route, struct kymo_block *block)
{
    struct scene *scene = KYMO_CONTAINER_OF(route, struct scene, route);
    block = kymo_linker_link(scene->linker, block);
    block->source = 0;
    kymo_slow_packets_read(scene->slow, (struct kymo_packet_block *)block);
    kymo_output_encode(&scene->output, block);
    kymo_block_unref(block);
}

static void store(struct scene *scene, uint64_t offset, const void *bytes, size_t size)
{
    offset %= PAGES * PAGE_BYTES;
    CHECK(pwrite(scene->inlet.memory.fd, bytes, KYMO_MIN(size, PAGES * PAGE_BYTES - offset),
                 (off_t)offset) >= 0);
}

/*
 * {1: page, 2: state, 3: id, 4: writer, 5: flags, 6: each fragment}. This keeps counts and lengths
 * right while packets are mutated; a store can then spoil them.
 */
static void write_chunk(struct scene *scene, struct kymo_cursor bytes)
{
    struct kymo_wire_message chunk = kymo_wire_parse(bytes);
    struct {
        uint32_t word, reserved, id;
        uint16_t writer, fragments_and_flags;
    } header = { 1 << 28 | (chunk.at[2].value & 3), 0, (uint32_t)chunk.at[3].value,
                 (uint16_t)chunk.at[4].value, (uint16_t)(chunk.at[5].value << 10) };
    KYMO_AUTO_BUFFER struct kymo_buffer page = { 0 };
    kymo_buffer_append(&page, &header, sizeof(header));
    KYMO_WIRE_FOREACH(field, &bytes) {
        if (field.number != 6 || !field.bytes.at)
            continue;
        uint8_t length[KYMO_VARINT_MAX];
        size_t size = kymo_cursor_left(&field.bytes);
        kymo_buffer_append(&page, length, (size_t)(kymo_varint_put(length, size) - length));
        kymo_buffer_append(&page, field.bytes.at, size);
        header.fragments_and_flags++;
    }
    memcpy(page.data, &header, sizeof(header));
    store(scene, chunk.at[1].value * PAGE_BYTES, page.data, page.size);
}

static void take_step(struct scene *scene, struct kymo_wire_field step)
{
    if (step.number == STEP_STORE) {
        struct kymo_wire_message place = kymo_wire_parse(step.bytes);
        store(scene, place.at[1].value, place.at[2].bytes.at, kymo_cursor_left(&place.at[2].bytes));
    } else if (step.number == STEP_CHUNK) {
        write_chunk(scene, step.bytes);
    } else if (step.number == STEP_COMMIT) {
        Kymo__Pb__Commit *commit =
            kymo__pb__commit__unpack(NULL, kymo_cursor_left(&step.bytes), step.bytes.at);
        if (commit)
            kymo_inlet_commit(&scene->inlet, commit);
        kymo__pb__commit__free_unpacked(commit, NULL);
    } else if (step.number == STEP_SCRAPE) {
        kymo_inlet_scrape(&scene->inlet, false);
        kymo_slow_packets_check(scene->slow, step.value);
    } else if (step.number == STEP_ADD_WRITER) {
        kymo_inlet_add_writer(&scene->inlet, (uint32_t)step.value, BUFFER);
    } else if (step.number == STEP_REMOVE_WRITER) {
        kymo_inlet_remove_writer(&scene->inlet, (uint32_t)step.value);
    }
}

/* Every packet is well formed, and has one sequence. A producer's has the true user and pid. */
static void check_trace(const struct kymo_buffer *bytes)
{
    struct kymo_cursor trace = kymo_cursor_over(bytes->data, bytes->size);
    KYMO_WIRE_FOREACH(packet, &trace) {
        size_t sequences = 0;
        KYMO_WIRE_FOREACH(field, &packet.bytes) {
            sequences += field.number == PB_PACKET_SEQUENCE;
            CHECK(field.number != SDK_PACKET_TRUSTED_UID || field.value == USER);
            CHECK(field.number != SDK_PACKET_TRUSTED_PID || field.value == PID);
            CHECK(field.number != PB_PACKET_DEFLATED && field.number != RD_PACKET_TRACE_CONFIG);
        }
        CHECK(!packet.bytes.failed && sequences == 1);
    }
    CHECK(!trace.failed);
}

static void play(struct scene *scene, struct kymo_cursor input)
{
    size_t held_bytes = 0;
    scene->inlet.holdings.user_bytes = &held_bytes;
    scene->route = (struct kymo_route){ USER, PID, 1, NULL, &scene->stats, publish };
    int memory = kymo_pages_create_file("fuzz", PAGES * PAGE_BYTES);
    CHECK(kymo_inlet_map(&scene->inlet, &memory, PAGE_BYTES));
    CHECK(kymo_inlet_open_route(&scene->inlet, BUFFER, &scene->route));
    KYMO_WIRE_FOREACH(step, &input)
        take_step(scene, step);
    kymo_inlet_scrape(&scene->inlet, true);
    kymo_inlet_close_route(&scene->inlet, BUFFER);
    kymo_inlet_deinit(&scene->inlet);

    struct kymo_counts counts = scene->output.counts[0];
    CHECK(!held_bytes && counts.events + counts.lost == scene->stats.packets + scene->stats.lost);
    kymo_writer_emit(&scene->output.writer);
    check_trace(&scene->output.writer.kept);
}

void fuzz_one(struct kymo_cursor input)
{
    struct kymo_target target = { KYMO_TARGET_PROCESS, .pid = getpid() };
    KYMO_AUTO(kymo_rules_deinit) struct kymo_rules rules = { 0 };
    CHECK_OK(kymo_rules_add(&rules, "slow=slow:1ms"));
    const struct kymo_recorder_options options = { event_base_new(), &target, &rules };
    struct kymo_recorder *recorder;
    CHECK_OK(kymo_recorder_create(&options, &recorder));

    struct scene scene = { .slow = kymo_slow_packets_create(recorder) };
    CHECK_OK(kymo_linker_create(kymo_recorder_catalog(recorder), &scene.linker));
    const struct kymo_preamble preamble = { &target,
                                            { &(struct kymo_source_type){ .name = "perfetto" } },
                                            .elsewhere = &(struct utsname){ .sysname = "Linux" } };
    const struct kymo_output_options output = { &preamble, .compression = KYMO_COMPRESS_NONE };
    CHECK_OK(kymo_output_init(&scene.output, -1, "the trace", &output));
    play(&scene, input);

    CHECK_OK(kymo_output_finish(&scene.output, 0, &(uint64_t){ 0 }));
    kymo_slow_packets_destroy(scene.slow);
    kymo_linker_destroy(scene.linker);
    kymo_recorder_destroy(recorder);
    event_base_free(options.loop);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return fuzz_mutate_proto(data, size, max_size, seed);
}
