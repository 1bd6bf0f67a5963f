#include "base/clock.h"
#include "recorder/clocks.h"
#include "trace/reader/wire.h"
#include "unit.h"

static uint64_t awake_ns = KYMO_SECOND, asleep_ns;

/* Takes the place of libc's. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): libc's are reserved */
int clock_gettime(clockid_t clock, struct timespec *now)
{
    bool stops = clock == CLOCK_MONOTONIC || clock == CLOCK_MONOTONIC_RAW;
    uint64_t time_ns = awake_ns + (stops ? 0 : asleep_ns);
    *now = (struct timespec){ (time_t)(time_ns / KYMO_SECOND), (long)(time_ns % KYMO_SECOND) };
    return 0;
}

/* Checks the snapshots that a trace gets next, as "MONOTONIC=BOOT " in seconds. */
static void expect(uint64_t *written, const char *expected)
{
    struct kymo_writer writer;
    assert_ok(kymo_writer_init(&writer, -1, "trace", KYMO_COMPRESS_NONE));
    kymo_clocks_write(&writer, written);
    struct kymo_buffer text = { 0 };
    struct kymo_cursor trace =
        kymo_cursor_over(kymo_buffer_text(&writer.packets), writer.packets.size);
    KYMO_WIRE_FOREACH(packet, &trace) {
        struct kymo_cursor snapshot =
            kymo_wire_parse(packet.bytes).at[PB_PACKET_CLOCK_SNAPSHOT].bytes;
        uint64_t seconds[PB_CLOCK_BOOTTIME + 1] = { 0 };
        KYMO_WIRE_FOREACH(field, &snapshot) {
            struct kymo_wire_message clock = kymo_wire_parse(field.bytes);
            seconds[clock.at[PB_CLOCK_ID].value] = clock.at[PB_CLOCK_TIMESTAMP].value / KYMO_SECOND;
        }
        kymo_buffer_printf(&text, "%" PRIu64 "=%" PRIu64 " ", seconds[PB_CLOCK_MONOTONIC],
                           seconds[PB_CLOCK_BOOTTIME]);
    }
    assert_string_equal(kymo_buffer_text(&text), expected);
    kymo_buffer_deinit(&text);
    kymo_writer_deinit(&writer);
}

TEST(test_each_trace_gets_both_sides_of_every_suspend)
{
    uint64_t streamed = 0, dumped = 0;
    expect(&streamed, "1=1 ");
    awake_ns += KYMO_SECOND;
    expect(&streamed, "");
    asleep_ns += 100 * KYMO_SECOND;
    expect(&streamed, "2=102 ");
    awake_ns += KYMO_SECOND;
    asleep_ns += 100 * KYMO_SECOND;
    expect(&streamed, "3=203 ");
    awake_ns += KYMO_SECOND;
    expect(&dumped, "1=1 2=102 3=203 4=204 ");
    expect(&dumped, "");
}

TEST(test_only_the_latest_suspends_are_remembered)
{
    struct kymo_buffer kept = { 0 };
    uint64_t streamed = UINT64_MAX;
    for (int left = 300; left-- > 0;) {
        char pair[48];
        awake_ns += KYMO_SECOND;
        asleep_ns += KYMO_SECOND;
        (void)snprintf(pair, sizeof(pair), "%" PRIu64 "=%" PRIu64 " ", awake_ns / KYMO_SECOND,
                       (awake_ns + asleep_ns) / KYMO_SECOND);
        expect(&streamed, streamed == UINT64_MAX ? "" : pair);
        /* The latest 255 lie between 256 readings, and a new trace adds the present one. */
        if (left <= 255)
            kymo_buffer_printf(&kept, "%s%s", pair, left ? "" : pair);
    }
    expect(&(uint64_t){ 0 }, kymo_buffer_text(&kept));
    kymo_buffer_deinit(&kept);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_each_trace_gets_both_sides_of_every_suspend),
        cmocka_unit_test(test_only_the_latest_suspends_are_remembered),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
