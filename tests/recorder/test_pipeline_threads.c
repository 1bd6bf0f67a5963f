/* A source of counted blocks, through the recorder and a stream, into a pipe that can stall. */
#include <event2/event.h>
#include <fcntl.h>

#include "recorder/stream.h"
#include "unit.h"

enum {
    EVENTS_PER_DRAIN = 10,
    BLOCK_BYTES = 64 << 10,
    DRAINS = 200
};

static struct {
    struct kymo_source source;
    struct kymo_sink sink;
    struct kymo_stream *stream;
    struct event_base *loop;
    atomic_uint drains;
    unsigned reduced;
    int pipe[2];
} rig;

static void encode(KYMO_UNUSED void *state, KYMO_UNUSED const struct kymo_block *block,
                   struct kymo_encoding *encoding)
{
    static const char filler[BLOCK_BYTES];
    kymo_proto_bytes(&encoding->writer->packets, PB_TRACE_PACKET, filler, sizeof(filler));
    kymo_writer_commit(encoding->writer);
}

static void drain(KYMO_UNUSED struct kymo_source *source, struct kymo_drain *call)
{
    rig.drains++;
    call->wait_ns = KYMO_MILLISECOND;
    call->reduce = true;
}

static void reduce(struct kymo_source *source, KYMO_UNUSED enum kymo_flush flush)
{
    static const struct kymo_block_type type = { .encode = encode };
    for (; rig.reduced < rig.drains; rig.reduced++) {
        struct kymo_block *block = kymo_block_create(&type, BLOCK_BYTES);
        assert_non_null(block);
        block->first_ns = block->last_ns = kymo_clock_now();
        block->events = EVENTS_PER_DRAIN - 1;
        block->lost = 1;
        kymo_source_publish(source, block);
    }
    if (rig.reduced >= DRAINS)
        event_base_loopbreak(rig.loop);
}

static void ignore(KYMO_UNUSED void *context)
{
}

static void destroy(KYMO_UNUSED struct kymo_source *source)
{
}

static void add(KYMO_UNUSED struct kymo_sink *sink, struct kymo_block *block, uint64_t watermark_ns)
{
    assert_true(watermark_ns <= block->first_ns);
    kymo_stream_add(rig.stream, block, watermark_ns);
}

static uint64_t flushed(KYMO_UNUSED struct kymo_sink *sink, KYMO_UNUSED enum kymo_flush flush,
                        uint64_t time_ns)
{
    return kymo_stream_flush(rig.stream, time_ns);
}

static struct kymo_error *open_pipe(KYMO_UNUSED struct kymo_destination *destination, int *fd,
                                    const char **name)
{
    *fd = rig.pipe[1];
    *name = "the pipe";
    return NULL;
}

static struct kymo_error *close_pipe(KYMO_UNUSED struct kymo_destination *destination,
                                     KYMO_UNUSED bool complete)
{
    close(rig.pipe[1]);
    return NULL;
}

static uint64_t read_to_end(int fd)
{
    static char bytes[BLOCK_BYTES];
    uint64_t total = 0;
    for (ssize_t got; (got = read(fd, bytes, sizeof(bytes))) > 0;)
        total += (uint64_t)got;
    return total;
}

TEST(a_stalled_loop_or_disk_does_not_stop_draining_and_loss_adds_up)
{
    static const struct kymo_source_type type = {
        .name = "counted", .drain = drain, .reduce = reduce, .destroy = destroy
    };
    rig.source.type = &type;
    rig.sink = (struct kymo_sink){ .add = add, .flushed = flushed };
    rig.loop = event_base_new();
    assert_int_equal(pipe2(rig.pipe, O_CLOEXEC), 0);

    struct kymo_target target = { .kind = KYMO_TARGET_PROCESS, .pid = getpid() };
    struct kymo_recorder *recorder;
    assert_ok(kymo_recorder_create(&(struct kymo_recorder_options){ rig.loop, &target, NULL },
                                   &recorder));
    kymo_recorder_add(recorder, &rig.source);

    struct kymo_preamble preamble = { .target = &target, .sources = { &type } };
    struct kymo_destination destination = { .open = open_pipe, .close = close_pipe };
    struct kymo_bell done;
    assert_ok(kymo_bell_init(&done, rig.loop, ignore, NULL));
    struct kymo_stream_options options = {
        .output = { .preamble = &preamble, .catalog = kymo_recorder_catalog(recorder), .compression = KYMO_COMPRESS_NONE, .from_ns = 1, },
        .destination = &destination,
        .memory = KYMO_MIB,
        .done = &done,
    };
    assert_ok(kymo_stream_create(&options, &rig.stream));
    kymo_stream_start(rig.stream);
    assert_ok(kymo_recorder_start(recorder, &rig.sink));

    while (rig.drains < DRAINS / 2) /* the loop is not running */
        usleep(1000);
    event_base_dispatch(rig.loop); /* no one reads the pipe */
    kymo_recorder_stop(recorder);
    kymo_stream_end(rig.stream, kymo_clock_now());

    uint64_t bytes = read_to_end(rig.pipe[0]);
    struct kymo_stream_totals totals;
    assert_ok(kymo_stream_finish(rig.stream, &totals));
    assert_int_equal(totals.bytes, bytes);
    assert_int_equal(totals.counts[0].events, bytes / BLOCK_BYTES * (EVENTS_PER_DRAIN - 1));
    assert_in_range(bytes / BLOCK_BYTES, 1, 2 * KYMO_MIB / BLOCK_BYTES);
    assert_int_equal(totals.counts[0].events + totals.counts[0].lost,
                     rig.drains * EVENTS_PER_DRAIN);

    close(rig.pipe[0]);
    kymo_bell_deinit(&done);
    kymo_recorder_destroy(recorder);
    event_base_free(rig.loop);
}

TEST(notes_of_one_kind_leave_room_for_others)
{
    struct event_base *loop = event_base_new();
    struct kymo_target target = { .kind = KYMO_TARGET_PROCESS, .pid = getpid() };
    struct kymo_recorder *recorder;
    assert_ok(
        kymo_recorder_create(&(struct kymo_recorder_options){ loop, &target, NULL }, &recorder));
    for (int i = 0; i < 1000; i++)
        kymo_recorder_note(recorder, "program %d", i / 2);
    kymo_recorder_note(recorder, "something else");

    const struct kymo_intern *notes = kymo_recorder_notes(recorder);
    assert_int_equal(notes->starts.count, 18);
    assert_string_equal(kymo_intern_get(notes, 16, NULL), "program 15");
    assert_string_equal(kymo_intern_get(notes, 17, NULL),
                        "further notes of that kind are left out");
    assert_string_equal(kymo_intern_get(notes, 18, NULL), "something else");
    kymo_recorder_destroy(recorder);
    event_base_free(loop);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stalled_loop_or_disk_does_not_stop_draining_and_loss_adds_up),
        cmocka_unit_test(notes_of_one_kind_leave_room_for_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
