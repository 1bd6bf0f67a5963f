/* Feeds made-up switches of a real process to the rules on waits, with some of them left out. */
#include "unit.h"

#include <event2/event.h>
#include <signal.h>
#include <sys/wait.h>

#include "recorder/recorder.h"
#include "recorder/target.h"
#include "recorder/thread.h"
#include "sources/sched/wait_rules.h"

enum step_kind {
    END,
    STARTS, /* the rules take what they know from /proc */
    WAKES,
    RUNS,
    SLEEPS,
    IS_PREEMPTED,
    OTHER_SLEEPS, /* some other thread leaves the CPU */
    CHECK,
};

struct step {
    unsigned time_ms;
    enum step_kind kind;
    unsigned cpu;
};

/* No kernel gives out this id. */
#define OTHER 5000000

struct counter {
    struct kymo_sink sink;
    unsigned fired;
};

static bool count(struct kymo_sink *sink, KYMO_UNUSED const struct kymo_trigger *trigger)
{
    KYMO_CONTAINER_OF(sink, struct counter, sink)->fired++;
    return true;
}

static void take_step(struct kymo_wait_rules *waits, pid_t tid, uint64_t time_ns,
                      const struct step *step)
{
    struct kymo_switch event = {
        .time_ns = time_ns,
        .prev.tid = step->kind == RUNS           ? 0
                    : step->kind == OTHER_SLEEPS ? OTHER
                                                 : tid,
        .next.tid = step->kind == RUNS ? tid : 0,
        .prev_state = step->kind == IS_PREEMPTED ? KYMO_TASK_PREEMPTED : KYMO_TASK_SLEEPING,
    };
    /* This also brings the CPU time in /proc up to date, as a scheduler's tick would. */
    assert_true(clock() > 0);
    if (step->kind == STARTS)
        kymo_wait_rules_start(waits);
    else if (step->kind == CHECK)
        kymo_wait_rules_check(waits, time_ns);
    else if (step->kind == WAKES)
        kymo_wait_rules_waking(waits, step->cpu,
                               &(struct kymo_waking){ .time_ns = time_ns, .task.tid = tid });
    else
        kymo_wait_rules_switch(waits, step->cpu, &event);
}

static unsigned count_triggers(const char *rule, pid_t tid, const struct step *steps)
{
    struct kymo_target target = { KYMO_TARGET_PROCESS, .pid = tid };
    struct kymo_rules rules = { 0 };
    struct kymo_recorder_options options = { .target = &target, .rules = &rules };
    struct kymo_recorder *recorder;
    struct kymo_wait_rules *waits;
    struct counter counter = { .sink.fire = count };
    assert_ok(kymo_rules_add(&rules, rule));
    assert_ok(kymo_loop_create(&options.loop));
    assert_ok(kymo_recorder_create(&options, &recorder));
    assert_ok(kymo_recorder_start(recorder, &counter.sink));
    assert_ok(kymo_wait_rules_create(recorder, true, &waits));

    uint64_t start_ns = kymo_clock_now();
    for (const struct step *step = steps; step->kind != END; step++)
        take_step(waits, tid, start_ns + step->time_ms * KYMO_MILLISECOND, step);
    take_step(waits, tid, start_ns + 200 * KYMO_MILLISECOND, &(struct step){ .kind = CHECK });

    kymo_wait_rules_destroy(waits);
    kymo_recorder_destroy(recorder);
    event_base_free(options.loop);
    kymo_rules_deinit(&rules);
    return counter.fired;
}

struct row {
    const char *name;
    bool runs_now; /* as /proc has it */
    unsigned fired;
    struct step steps[8];
};

static pid_t stopped;

static int start_stopped(KYMO_UNUSED void **state)
{
    stopped = fork();
    if (!stopped)
        _exit(raise(SIGSTOP));
    return stopped < 0 || waitpid(stopped, NULL, WUNTRACED) != stopped;
}

static int end_stopped(KYMO_UNUSED void **state)
{
    return stopped > 0 && (kill(stopped, SIGKILL) || waitpid(stopped, NULL, 0) != stopped);
}

static void check_rows(const char *rule, const struct row *rows, size_t count)
{
    for (const struct row *row = rows; row < rows + count; row++) {
        unsigned fired = count_triggers(rule, row->runs_now ? getpid() : stopped, row->steps);
        if (fired != row->fired)
            fail_msg("%s: fired %u times", row->name, fired);
    }
}

TEST(an_omitted_switch_makes_no_busy_spell)
{
    static const struct row rows[] = {
        { "never ends", true, 1, { { 0, RUNS, 0 }, { 60, CHECK, 0 } } },
        { "ends", false, 1, { { 0, RUNS, 0 }, { 60, SLEEPS, 0 } } },
        { "ends just after a check",
          false,
          1,
          { { 0, RUNS, 0 }, { 60, CHECK, 0 }, { 61, SLEEPS, 0 } } },
        { "changes CPU",
          false,
          1,
          { { 0, RUNS, 0 }, { 20, IS_PREEMPTED, 0 }, { 40, RUNS, 1 }, { 60, SLEEPS, 1 } } },
        { "sleep omitted", false, 0, { { 0, RUNS, 0 } } },
        { "sleep omitted, runs elsewhere",
          false,
          0,
          { { 0, RUNS, 0 }, { 60, WAKES, 1 }, { 61, RUNS, 1 }, { 62, SLEEPS, 1 } } },
        { "sleep and return omitted",
          false,
          0,
          { { 0, RUNS, 0 }, { 10, OTHER_SLEEPS, 0 }, { 60, WAKES, 1 }, { 62, SLEEPS, 1 } } },
        { "sleep omitted, then a true spell",
          true,
          1,
          { { 0, RUNS, 0 }, { 10, RUNS, 1 }, { 20, OTHER_SLEEPS, 0 } } },
    };
    check_rows("busy=*:50ms", rows, KYMO_COUNT(rows));
}

TEST(an_omitted_switch_makes_no_wait_for_a_cpu)
{
    static const struct row rows[] = {
        { "ends", true, 1, { { 0, WAKES, 0 }, { 60, RUNS, 0 } } },
        { "ends just after a check",
          true,
          1,
          { { 0, WAKES, 0 }, { 60, CHECK, 0 }, { 61, RUNS, 0 } } },
        { "end omitted", true, 0, { { 0, WAKES, 0 }, { 60, CHECK, 0 } } },
        { "end and sleep omitted", false, 0, { { 0, WAKES, 0 }, { 60, CHECK, 0 } } },
        { "running from the start",
          true,
          0,
          { { 0, STARTS, 0 }, { 150, WAKES, 1 }, { 151, SLEEPS, 0 } } },
    };
    check_rows("runnable=50ms", rows, KYMO_COUNT(rows));
}

TEST(an_omitted_waking_makes_no_long_sleep)
{
    static const struct row rows[] = {
        { "never ends", false, 1, { { 0, RUNS, 0 }, { 1, SLEEPS, 0 }, { 60, CHECK, 0 } } },
        { "ends", true, 1, { { 0, RUNS, 0 }, { 1, SLEEPS, 0 }, { 60, WAKES, 0 } } },
        { "end omitted", true, 0, { { 0, RUNS, 0 }, { 1, SLEEPS, 0 }, { 60, CHECK, 0 } } },
    };
    check_rows("blocked=*:50ms", rows, KYMO_COUNT(rows));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_omitted_switch_makes_no_busy_spell),
        cmocka_unit_test(an_omitted_switch_makes_no_wait_for_a_cpu),
        cmocka_unit_test(an_omitted_waking_makes_no_long_sleep),
    };
    return cmocka_run_group_tests(tests, start_stopped, end_stopped);
}
