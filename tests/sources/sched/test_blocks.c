/* Packs made-up timelines, and reads the encoder's packets back by the rules of Perfetto's reader.
 */
#include "sources/sched/lane.h"
#include "sources/sched/state.h"
#include "sources/wire.h"
#include "unit.h"

#define EVENTS 3000

/* Both sides of what a record can hold, and of what a TIME record can. */
static const uint64_t steps_ns[] = { 10, 131071, 131072, 300000000, UINT64_C(1) << 38 };
static uint64_t step_ns;

/* Event i is at (i + 1) * step_ns, and `running[i]` has the CPU from then until the next. */
struct timeline {
    pid_t running[EVENTS];
    pid_t waker[EVENTS]; /* -1 where event i is no waking */
};

struct reader {
    struct timeline seen;
    bool has_switch;
    pid_t running;
    size_t slot, wakings, loss_marks;
};

struct event {
    uint64_t time_ns;
    size_t order;
    bool is_switch;
    pid_t tid;     /* that comes in */
    pid_t running; /* -1 in the compact form */
};

struct events {
    struct event *items;
    size_t count, capacity;
};

static struct kymo_task task_of(pid_t tid)
{
    static const char names[][KYMO_TASK_NAME_SIZE] = { "idle", "one", "two", "three" };
    return (struct kymo_task){ tid, tid % 3 ? 120 : -1, names[tid % 4] };
}

static void add_event(struct events *events, struct event event)
{
    event.order = events->count;
    assert_true(KYMO_ARRAY_PUSH(events, event));
}

static void read_columns(struct kymo_cursor compact, bool is_switch, struct events *events)
{
    struct kymo_cursor times = wire_find(compact, is_switch ? 1 : 7).bytes;
    struct kymo_cursor tids = wire_find(compact, is_switch ? 3 : 8).bytes;
    for (uint64_t time_ns = 0; kymo_cursor_left(&times);) {
        time_ns += kymo_cursor_varint(&times);
        add_event(events,
                  (struct event){ time_ns, 0, is_switch, (pid_t)kymo_cursor_varint(&tids), -1 });
    }
    assert_false(tids.failed || kymo_cursor_left(&tids));
}

static void read_bundle(struct kymo_cursor bundle, struct events *events)
{
    read_columns(wire_find(bundle, PB_BUNDLE_COMPACT_SCHED).bytes, true, events);
    read_columns(wire_find(bundle, PB_BUNDLE_COMPACT_SCHED).bytes, false, events);
    for (struct wire_field field; wire_next(&bundle, &field);) {
        if (field.number != PB_BUNDLE_EVENT)
            continue;
        struct wire_field full = wire_find(field.bytes, PB_FTRACE_SCHED_SWITCH);
        add_event(events,
                  (struct event){ wire_find(field.bytes, PB_FTRACE_TIMESTAMP).value, 0, full.number,
                                  (pid_t)wire_find(full.bytes, PB_SWITCH_NEXT_PID).value,
                                  (pid_t)wire_find(field.bytes, PB_FTRACE_PID).value });
    }
}

static int compare_events(const void *left, const void *right)
{
    const struct event *a = left, *b = right;
    return KYMO_COMPARE(a->time_ns, b->time_ns) ?: KYMO_COMPARE(a->order, b->order);
}

static void apply(struct reader *reader, const struct event *event)
{
    for (; (reader->slot + 1) * step_ns < event->time_ns; reader->slot++)
        reader->seen.running[reader->slot] = reader->running;
    /* The reader drops compact events until it knows who is running. */
    assert_true(reader->has_switch || event->running >= 0);
    if (event->is_switch) {
        assert_true(!reader->has_switch || event->running < 0 || event->running == reader->running);
        reader->running = event->tid;
        reader->has_switch = true;
    } else {
        reader->seen.waker[reader->slot] = event->running >= 0 ? event->running : reader->running;
        reader->wakings++;
    }
}

static void read_trace(const struct kymo_buffer *packets, struct reader *reader)
{
    struct events events = { 0 };
    struct kymo_cursor trace = kymo_cursor_over(packets->data, packets->size);
    for (struct wire_field packet; wire_next(&trace, &packet);) {
        struct kymo_cursor bundle = wire_find(packet.bytes, PB_PACKET_FTRACE_EVENTS).bytes;
        reader->loss_marks += wire_find(bundle, PB_BUNDLE_LOST_EVENTS).value;
        read_bundle(bundle, &events);
    }
    if (events.count)
        qsort(events.items, events.count, sizeof(*events.items), compare_events);
    memset(reader->seen.waker, -1, sizeof(reader->seen.waker));
    KYMO_ARRAY_FOREACH(event, &events)
        apply(reader, event);
    free(events.items);
}

struct run {
    uint64_t seed, seal_one_in;
    bool loses_events, loses_blocks;
    size_t first_slot; /* blocks that end before it are outside the window */
    struct kymo_lane lane;
    struct kymo_encoding encoding;
    void *state;
    struct timeline truth;
    uint64_t kept, lost;
};

static void seal(struct run *run)
{
    struct kymo_block *block = kymo_lane_seal(&run->lane, 0);
    run->kept += block->events;
    run->lost += block->lost;
    if (block->last_ns >= run->encoding.from_ns &&
        !(run->loses_blocks && !random_below(&run->seed, 4)))
        block->type->encode(run->state, block, &run->encoding);
    kymo_block_unref(block);
}

static void play(struct run *run)
{
    pid_t running = 1;
    for (size_t i = 0, skipping = 0; i < EVENTS; i++) {
        if (run->loses_events && !skipping && !random_below(&run->seed, 100)) {
            skipping = 1 + random_below(&run->seed, KYMO_MIN(30, EVENTS - i));
            if (run->lane.events)
                seal(run);
            kymo_lane_lose(&run->lane, skipping);
        }
        bool is_switch = i == 0 || i == EVENTS - 1 || random_below(&run->seed, 2);
        pid_t other = (running + 1 + (pid_t)random_below(&run->seed, 4999)) % 5000;
        uint64_t time_ns = (i + 1) * step_ns;
        if (skipping)
            skipping--;
        else if (is_switch)
            kymo_lane_switch(&run->lane,
                             &(struct kymo_switch){ time_ns, task_of(running), task_of(other), 1 });
        else
            kymo_lane_waking(&run->lane,
                             &(struct kymo_waking){ time_ns, task_of(other), running, 0, 0 });
        run->truth.waker[i] = is_switch ? -1 : running;
        run->truth.running[i] = running = is_switch ? other : running;
        if (kymo_lane_is_full(&run->lane) ||
            (run->lane.events && !random_below(&run->seed, run->seal_one_in)))
            seal(run);
    }
    seal(run);
}

static void record(struct run *run, struct reader *reader)
{
    step_ns = steps_ns[run->seed % KYMO_COUNT(steps_ns)];
    run->seal_one_in = run->seed % 7 || run->loses_blocks ? 20 : EVENTS;
    struct kymo_writer writer;
    assert_ok(kymo_writer_init(&writer, -1, "test", KYMO_COMPRESS_NONE));
    run->encoding =
        (struct kymo_encoding){ .writer = &writer, .from_ns = (run->first_slot + 1) * step_ns };
    run->state = calloc(1, kymo_sched_block_type.state_size);
    play(run);
    kymo_sched_block_type.finish(run->state, &run->encoding);
    assert_null(writer.failure);
    read_trace(&writer.packets, reader);
    assert_int_equal(run->kept + run->lost, EVENTS);
    free(run->state);
    kymo_lane_deinit(&run->lane);
    kymo_writer_deinit(&writer);
}

TEST(any_window_of_blocks_is_complete_from_its_start)
{
    for (uint64_t seed = 0; seed < 100; seed++) {
        struct run run = { .seed = seed, .first_slot = seed * 29 };
        struct reader reader = { 0 };
        record(&run, &reader);
        assert_int_equal(reader.loss_marks, 0);
        for (size_t i = run.first_slot; i < EVENTS - 1; i++) {
            assert_int_equal(reader.seen.running[i], run.truth.running[i]);
            assert_int_equal(reader.seen.waker[i], run.truth.waker[i]);
        }
    }
}

TEST(a_gap_gives_no_time_and_no_waking_to_the_wrong_thread)
{
    for (uint64_t seed = 0; seed < 200; seed++) {
        struct run run = { .seed = seed, .loses_events = seed % 3, .loses_blocks = seed % 3 != 1 };
        struct reader reader = { 0 };
        record(&run, &reader);
        size_t known = 0;
        for (size_t i = 0; i < EVENTS; i++) {
            known += reader.seen.running[i] != 0;
            if (reader.seen.running[i])
                assert_int_equal(reader.seen.running[i], run.truth.running[i]);
            if (reader.seen.waker[i] >= 0)
                assert_int_equal(reader.seen.waker[i], run.truth.waker[i]);
        }
        assert_true(reader.loss_marks > 0 && known > EVENTS / 3);
    }
}

TEST(old_and_new_state_bits_mean_the_same)
{
    static const char old[] =
        "__print_flags(REC->prev_state & (2048-1), \"|\", { 1, \"S\"} , "
        "{ 2, \"D\" }, { 4, \"T\" }, { 8, \"t\" }, { 16, \"Z\" }, { 32, \"X\" }, "
        "{ 64, \"x\" }, { 128, \"K\" }, { 256, \"W\" }, { 512, \"P\" }, "
        "{ 1024, \"N\" }) : \"R\"";
    static const char new[] = "{ 0x0001, \"S\" }, { 0x0002, \"D\" }, { 0x0004, \"T\" }, "
                              "{ 0x0008, \"t\" }, { 0x0010, \"X\" }, { 0x0020, \"Z\" }, "
                              "{ 0x0040, \"P\" }, { 0x0080, \"I\" }) : \"R\"";
    static const uint32_t rows[][3] = {
        { 0, 0, KYMO_TASK_RUNNABLE },
        { 1, 1, KYMO_TASK_SLEEPING },
        { 130, 2, KYMO_TASK_UNINTERRUPTIBLE },
        { 16, 32, KYMO_TASK_ZOMBIE },
        { 64, 16, KYMO_TASK_DEAD },
        { 512, 64, KYMO_TASK_PARKED },
        { 2048, 256, KYMO_TASK_PREEMPTED },
    };
    const struct kymo_state_map maps[] = { kymo_state_map_parse(old), kymo_state_map_parse(new),
                                           kymo_state_map_parse("") };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        for (size_t map = 0; map < KYMO_COUNT(maps); map++)
            assert_int_equal(kymo_state_translate(&maps[map], rows[i][map > 0]), rows[i][2]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_window_of_blocks_is_complete_from_its_start),
        cmocka_unit_test(a_gap_gives_no_time_and_no_waking_to_the_wrong_thread),
        cmocka_unit_test(old_and_new_state_bits_mean_the_same),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
