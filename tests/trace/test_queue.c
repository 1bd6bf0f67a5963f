/* The reader's queue against a simple model: what was pushed comes back whole, in time order. */
#include "trace/reader/queue.h"
#include "unit.h"

#define STREAMS 7
#define RECORDS 20000

static const char tail_bytes[300] = "any bytes";

/* The record with a serial number, which is its first field. Returns its number of fields. */
static unsigned make(uint64_t serial, uint64_t time_ns, struct kymo_queued *record)
{
    uint64_t seed = serial;
    unsigned count = 1 + (unsigned)random_below(&seed, KYMO_QUEUED_FIELDS);
    *record = (struct kymo_queued){ .time_ns = time_ns,
                                    .kind = (unsigned)random_below(&seed, KYMO_QUEUED_KINDS),
                                    .fields = { serial } };
    for (unsigned i = 1; i < count; i++)
        record->fields[i] = UINT64_MAX >> random_below(&seed, 64);
    if (serial % 3 == 0)
        record->tail = kymo_cursor_over(tail_bytes, random_below(&seed, sizeof(tail_bytes)));
    return count;
}

struct model {
    struct kymo_queue queue;
    struct kymo_stream streams[STREAMS];
    uint64_t times[RECORDS], last_ns, last_serial[STREAMS];
    bool taken[RECORDS];
};

static void drain(struct model *model, uint64_t until_ns, uint64_t pushed)
{
    struct kymo_queued got, wanted;
    for (struct kymo_stream *stream; (stream = kymo_queue_pop(&model->queue, until_ns, &got));) {
        uint64_t serial = got.fields[0], *last = &model->last_serial[serial % STREAMS];
        assert_true(serial < pushed && !model->taken[serial]);
        make(serial, model->times[serial], &wanted);
        assert_ptr_equal(stream, &model->streams[serial % STREAMS]);
        assert_true(got.time_ns == wanted.time_ns && got.kind == wanted.kind);
        assert_memory_equal(got.fields, wanted.fields, sizeof(got.fields));
        assert_int_equal(kymo_cursor_left(&got.tail), kymo_cursor_left(&wanted.tail));
        if (kymo_cursor_left(&got.tail))
            assert_memory_equal(got.tail.at, tail_bytes, kymo_cursor_left(&got.tail));

        assert_true(got.time_ns >= model->last_ns && got.time_ns <= until_ns);
        if (*last && model->times[*last - 1] == got.time_ns)
            assert_true(serial >= *last);
        *last = serial + 1;
        model->last_ns = got.time_ns;
        model->taken[serial] = true;
    }
    for (uint64_t serial = 0; serial < pushed; serial++)
        assert_int_equal(model->taken[serial], model->times[serial] <= until_ns);
}

TEST(test_records_come_back_whole_and_in_order)
{
    for (uint64_t run = 0; run < 8; run++) {
        static struct model model;
        uint64_t seed = run, watermark = 0, jitter = UINT64_C(1) << run * 2;
        memset(&model, 0, sizeof(model));
        for (uint64_t serial = 0; serial < RECORDS; serial++) {
            struct kymo_queued record;
            model.times[serial] = 1 + serial / 16 * 16 + random_below(&seed, jitter);
            unsigned count = make(serial, model.times[serial], &record);
            kymo_queue_push(&model.queue, &model.streams[serial % STREAMS], &record, count);
            if (random_below(&seed, 500) == 0) {
                watermark += random_below(&seed, serial / 16 * 16 - watermark + 1);
                drain(&model, watermark, serial + 1);
            }
        }
        assert_false(model.queue.failed);
        drain(&model, UINT64_MAX, RECORDS);
        kymo_queue_deinit(&model.queue);
    }
}

TEST(test_a_stream_that_is_drained_as_it_fills_stays_small)
{
    struct kymo_queue queue = { 0 };
    struct kymo_stream stream = { 0 };
    struct kymo_queued record = { 0 };
    for (uint64_t time_ns = 100; time_ns < 100000; time_ns++) {
        kymo_queue_push(&queue, &stream, &(struct kymo_queued){ .time_ns = time_ns }, 2);
        kymo_queue_pop(&queue, time_ns - 100, &record);
    }
    assert_int_equal(record.time_ns, 99899);
    size_t held = 0;
    for (struct kymo_piece *piece = queue.heap.items[0].piece; piece; piece = piece->next)
        held += piece->capacity;
    assert_true(held <= 8192);
    kymo_queue_deinit(&queue);
}

TEST(test_equal_times_go_by_the_start_of_their_runs)
{
    static struct kymo_stream streams[RECORDS];
    struct kymo_queue queue = { 0 };
    uint64_t seed = 1;
    for (size_t i = 0; i < RECORDS; i++) {
        struct kymo_queued record = { .time_ns = i / 64 + random_below(&seed, 3),
                                      .goes_first = i % 7 == 0 };
        kymo_queue_push(&queue, &streams[i], &record, 0);
        record.time_ns += random_below(&seed, 9);
        kymo_queue_push(&queue, &streams[i], &record, 0);
    }
    uint64_t last = 0;
    struct kymo_queued got;
    for (struct kymo_stream *stream; (stream = kymo_queue_pop(&queue, UINT64_MAX, &got));) {
        size_t i = (size_t)(stream - streams);
        uint64_t order = (got.time_ns * 2 + (i % 7 != 0)) * RECORDS + i;
        assert_true(order >= last);
        last = order;
    }
    assert_int_equal(queue.popped, 2 * RECORDS);
    kymo_queue_deinit(&queue);
}

TEST(test_a_tail_may_be_of_any_size)
{
    static uint8_t tail[1 << 20];
    for (size_t i = 0; i < sizeof(tail); i++)
        tail[i] = (uint8_t)(i % 251);
    struct kymo_queue queue = { 0 };
    struct kymo_stream stream = { 0 };
    struct kymo_queued record = { 0 };
    for (size_t size = 1; size <= sizeof(tail); size *= 2) {
        record.tail = kymo_cursor_over(tail, size);
        kymo_queue_push(&queue, &stream, &record, 0);
    }
    for (size_t size = 1; size <= sizeof(tail); size *= 2) {
        assert_ptr_equal(kymo_queue_pop(&queue, 0, &record), &stream);
        assert_int_equal(kymo_cursor_left(&record.tail), size);
        assert_memory_equal(record.tail.at, tail, size);
    }
    kymo_queue_deinit(&queue);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_records_come_back_whole_and_in_order),
        cmocka_unit_test(test_a_stream_that_is_drained_as_it_fills_stays_small),
        cmocka_unit_test(test_equal_times_go_by_the_start_of_their_runs),
        cmocka_unit_test(test_a_tail_may_be_of_any_size),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
