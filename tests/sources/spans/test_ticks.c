#include "unit.h"

#include "sources/spans/ticks.h"

/* A machine with a 3 GHz counter, whose clock is steered by `ppm`. */
struct machine {
    struct kymo_clock_pair now;
    struct kymo_timeline timeline;
    uint64_t seed;
    int64_t ppm;
};

static struct kymo_clock_pair pass(struct machine *machine, uint64_t ms)
{
    machine->now.ticks += ms * 3000000;
    machine->now.time_ns += ms * (uint64_t)(1000000 + machine->ppm);
    return machine->now;
}

static void sample(struct machine *machine)
{
    struct kymo_clock_pair noisy = machine->now;
    noisy.time_ns += random_below(&machine->seed, 100);
    kymo_timeline_add(&machine->timeline, noisy);
}

static void assert_placed(const struct machine *machine, struct kymo_clock_pair event)
{
    const struct kymo_timeline *timeline = &machine->timeline;
    const struct kymo_tick_line *line =
        kymo_lines_find(timeline->lines, timeline->count, event.ticks);
    assert_in_range(kymo_line_time(line, event.ticks), event.time_ns - 5000, event.time_ns + 5000);
}

static void run_for(struct machine *machine, int rounds)
{
    for (; rounds; rounds--) {
        machine->ppm = (int64_t)random_below(&machine->seed, 60) - 30;
        struct kymo_clock_pair event = pass(machine, 1 + random_below(&machine->seed, 125));
        pass(machine, random_below(&machine->seed, 125));
        sample(machine);
        assert_placed(machine, event);
    }
}

TEST(times_follow_a_steered_clock_and_suspends)
{
    for (int resets = 0; resets < 2; resets++) {
        struct machine machine = { .now = { UINT64_C(1) << 50, KYMO_SECOND, 0 }, .seed = 1 };
        sample(&machine);
        run_for(&machine, 30000); /* an hour */

        machine.ppm = 0;
        pass(&machine, 250);
        sample(&machine);
        struct kymo_clock_pair before = pass(&machine, 240);
        pass(&machine, 100);
        machine.now.time_ns += 60 * KYMO_SECOND;
        machine.now.asleep_ns += 60 * KYMO_SECOND;
        machine.now.ticks = resets ? 0 : machine.now.ticks;
        struct kymo_clock_pair after = pass(&machine, 100);
        pass(&machine, 5);
        sample(&machine);
        assert_placed(&machine, before);
        assert_placed(&machine, after);
        run_for(&machine, 100);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = { cmocka_unit_test(
        times_follow_a_steered_clock_and_suspends) };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
