#include "unit.h"

#include <malloc.h>
#include <signal.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "base/cursor.h"
#include "recorder/catalog_entries.h"

/* No kernel gives out these ids, so to /proc they are all gone. */
enum {
    ROOT = 5000000,
    CHILD,
    GRANDCHILD,
    OTHER,
    THREAD,
    MANY = 6000000
};

#define US KYMO_MICROSECOND
#define MS KYMO_MILLISECOND

static struct kymo_target target;
static struct kymo_catalog *catalog;
static uint64_t t0;

static void restart(struct kymo_target new_target)
{
    kymo_catalog_destroy(catalog);
    target = new_target;
    assert_ok(kymo_catalog_create(&target, &catalog));
}

static int set_up(KYMO_UNUSED void **state)
{
    t0 = kymo_clock_now() - KYMO_SECOND;
    restart((struct kymo_target){ KYMO_TARGET_PROCESS, .pid = ROOT });
    kymo_catalog_process(catalog, ROOT, t0);
    return 0;
}

static int tear_down(KYMO_UNUSED void **state)
{
    kymo_catalog_destroy(KYMO_TAKE_PTR(catalog));
    return 0;
}

static struct kymo_process *process_at(pid_t pid, uint64_t after_ns)
{
    return kymo_catalog_process(catalog, pid, t0 + after_ns);
}

static struct kymo_thread *thread_at(pid_t pid, pid_t tid, uint64_t after_ns)
{
    return kymo_catalog_thread(catalog, pid, tid, t0 + after_ns);
}

static void fork_at(pid_t parent, pid_t pid, pid_t tid, uint64_t after_ns)
{
    kymo_catalog_note_fork(catalog, parent, pid, tid, t0 + after_ns);
}

static void exit_at(pid_t pid, pid_t tid, uint64_t after_ns)
{
    kymo_catalog_note_exit(catalog, pid, tid, t0 + after_ns);
}

static void write_changes(uint64_t *version, struct kymo_buffer *out)
{
    struct kymo_writer writer;
    FILE *file = fopen("/dev/null", "we");
    assert_ok(kymo_writer_init(&writer, fileno(file), "null", KYMO_COMPRESS_NONE));
    kymo_catalog_write_changes(catalog, 0, true, &writer, version);
    if (out)
        kymo_buffer_append(out, writer.packets.data, writer.packets.size);
    kymo_writer_deinit(&writer);
    fclose(file);
}

static bool is_written(const char *text)
{
    KYMO_AUTO_BUFFER struct kymo_buffer packets = { 0 };
    write_changes(&(uint64_t){ 0 }, &packets);
    return memmem(kymo_buffer_text(&packets), packets.size, text, strlen(text));
}

TEST(an_exec_is_a_new_entry_on_the_same_tracks)
{
    fork_at(ROOT, CHILD, CHILD, 1 * MS);
    uint64_t thread_uuid = thread_at(CHILD, CHILD, 2 * MS)->track_uuid;
    kymo_catalog_note_exec(catalog, CHILD, "cc", t0 + 3 * MS);

    const struct kymo_process *before = process_at(CHILD, 2 * MS),
                              *after = process_at(CHILD, 4 * MS);
    assert_int_equal(before->exec_count, 0);
    assert_int_equal(after->exec_count, 1);
    assert_int_equal(before->track_uuid, after->track_uuid);
    assert_int_equal(after->start_ns, t0 + 1 * MS);
    assert_int_equal(thread_at(CHILD, CHILD, 4 * MS)->track_uuid, thread_uuid);
    assert_string_equal(kymo_process_name(after), "cc");
}

TEST(a_reused_id_is_a_new_entry)
{
    fork_at(ROOT, CHILD, CHILD, 1 * MS);
    exit_at(CHILD, CHILD, 2 * MS);
    fork_at(OTHER, CHILD, CHILD, 3 * MS);
    assert_int_not_equal(process_at(CHILD, 1500 * US)->track_uuid,
                         process_at(CHILD, 4 * MS)->track_uuid);
    assert_true(process_at(CHILD, 1500 * US)->in_target);
    assert_false(process_at(CHILD, 4 * MS)->in_target);

    fork_at(ROOT, ROOT, THREAD, 1 * MS);
    exit_at(ROOT, THREAD, 2 * MS);
    fork_at(OTHER, OTHER, THREAD, 3 * MS);
    assert_int_equal(thread_at(0, THREAD, 1500 * US)->pid, ROOT);
    assert_int_equal(thread_at(0, THREAD, 4 * MS)->pid, OTHER);
}

TEST(the_targets_pid_is_the_target_only_once)
{
    exit_at(ROOT, ROOT, 1 * MS);
    fork_at(OTHER, ROOT, ROOT, 2 * MS);
    assert_true(process_at(ROOT, 0)->in_target);
    assert_false(process_at(ROOT, 3 * MS)->in_target);
}

/* Two sources report one family, each with its own timestamps, in any order at all. */
TEST(order_and_repeats_do_not_matter)
{
    enum {
        REPORTS = 8
    };
    for (uint64_t round = 0, seed = 1; round < 2000; round++) {
        set_up(NULL);
        unsigned order[2 * REPORTS];
        for (unsigned i = 0; i < KYMO_COUNT(order); i++) {
            unsigned other = (unsigned)random_below(&seed, i + 1);
            order[i] = other == i ? i : order[other];
            order[other] = i;
        }
        for (size_t i = 0; i < KYMO_COUNT(order); i++) {
            unsigned report = order[i] % REPORTS;
            uint64_t at = (report + 1) * MS + order[i] / REPORTS * 3 * US;
            switch (report) {
            case 0:
                fork_at(ROOT, CHILD, CHILD, at);
                break;
            case 1:
                kymo_catalog_note_exec(catalog, CHILD, "make", t0 + at);
                break;
            case 2:
                fork_at(CHILD, GRANDCHILD, GRANDCHILD, at);
                break;
            case 3:
                fork_at(CHILD, CHILD, THREAD, at);
                break;
            case 4:
                kymo_catalog_note_name(catalog, CHILD, THREAD, "old", t0 + at);
                break;
            case 5:
                kymo_catalog_note_name(catalog, CHILD, THREAD, "new", t0 + at);
                break;
            case 6:
                exit_at(CHILD, THREAD, at);
                break;
            default:
                exit_at(CHILD, CHILD, at);
            }
        }
        const struct kymo_process *child = process_at(CHILD, 7 * MS);
        assert_int_equal(child->exec_count, 1);
        assert_int_equal(child->track_uuid, process_at(CHILD, 1100 * US)->track_uuid);
        assert_string_equal(kymo_process_name(child), "make");
        assert_in_range(kymo_process_end_ns(child), t0 + 8 * MS, t0 + 8 * MS + 3 * US);
        assert_true(process_at(GRANDCHILD, 9 * MS)->in_target);
        assert_ptr_equal(thread_at(0, THREAD, 4100 * US), thread_at(CHILD, THREAD, 6900 * US));
        assert_string_equal(kymo_thread_name(thread_at(0, THREAD, 5 * MS)), "new");
    }
}

TEST(an_orphan_stays_in_the_target_and_a_vouched_family_joins_it)
{
    fork_at(ROOT, CHILD, CHILD, 1 * MS);
    fork_at(CHILD, GRANDCHILD, GRANDCHILD, 2 * MS);
    exit_at(CHILD, CHILD, 3 * MS);
    kymo_catalog_prune(catalog, t0 + 10 * MS);
    assert_true(process_at(GRANDCHILD, 20 * MS)->in_target);

    fork_at(OTHER, MANY, MANY, 21 * MS);
    assert_false(process_at(MANY, 22 * MS)->in_target);
    kymo_catalog_vouch(catalog, OTHER, t0 + 22 * MS);
    assert_true(process_at(MANY, 22 * MS)->in_target);
}

TEST(arguments_are_kept_only_within_the_target)
{
    fork_at(ROOT, CHILD, CHILD, 1 * MS);
    kymo_catalog_note_command(catalog, CHILD, "cc\0inside", 10, t0 + 2 * MS);
    kymo_catalog_note_exec(catalog, OTHER, "mysql", t0 + 2 * MS);
    kymo_catalog_note_command(catalog, OTHER, "mysql\0secret", 13, t0 + 2 * MS);
    assert_true(is_written("inside"));
    assert_true(is_written("mysql"));
    assert_false(is_written("secret"));

    kymo_catalog_note_exec(catalog, CHILD, "as", t0 + 3 * MS);
    assert_false(is_written("inside"));
}

TEST(a_waiting_command_goes_by_what_it_will_run)
{
    static char program[] = "/opt/server", argument[] = "--port";
    char *const argv[] = { program, argument, NULL };
    pid_t child = fork();
    if (child == 0)
        _exit(pause());
    restart((struct kymo_target){ KYMO_TARGET_COMMAND, child, .argv = argv, .user = 1234 });

    for (uint64_t later_ns = 0; later_ns <= 2 * KYMO_SECOND; later_ns += 2 * KYMO_SECOND) {
        const struct kymo_process *process =
            kymo_catalog_process(catalog, child, kymo_clock_now() + later_ns);
        size_t size;
        assert_memory_equal(kymo_process_command(process, &size), "/opt/server\0--port", 19);
        assert_string_equal(kymo_process_name(process), "server");
        assert_int_equal(process->user, 1234);
        kymo_catalog_prune(catalog, 0);
    }
    assert_false(kymo_catalog_process(catalog, getpid(), kymo_clock_now())->in_target);
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
}

TEST(a_reference_outlasts_pruning)
{
    fork_at(ROOT, CHILD, CHILD, 1 * MS);
    fork_at(CHILD, CHILD, THREAD, 2 * MS);
    kymo_catalog_note_name(catalog, CHILD, THREAD, "kept", t0 + 2 * MS);
    struct kymo_thread *thread = kymo_thread_ref(thread_at(CHILD, THREAD, 2 * MS));
    exit_at(CHILD, THREAD, 3 * MS);
    exit_at(CHILD, CHILD, 3 * MS);
    kymo_catalog_prune(catalog, UINT64_MAX / 2);
    assert_int_equal(kymo_thread_process(thread)->pid, CHILD);
    assert_true(is_written("kept"));
    kymo_thread_unref(thread);
    kymo_catalog_prune(catalog, UINT64_MAX / 2);
    assert_false(is_written("kept"));
}

TEST(an_exit_that_nobody_reported_is_noticed)
{
    kymo_catalog_note_name(catalog, ROOT, THREAD, "vanished", t0);
    kymo_catalog_thread(catalog, getpid(), getpid(), kymo_clock_now());
    kymo_catalog_prune(catalog, t0);
    assert_true(is_written("vanished"));
    kymo_catalog_prune(catalog, kymo_clock_now() + 1);
    assert_false(is_written("vanished"));
    assert_true(is_written("test_recorder_c"));
}

TEST(a_thread_forgotten_under_churn_keeps_its_track)
{
    uint64_t uuid = 0, version = 0;
    for (pid_t i = 0; i < 2000; i++) {
        fork_at(ROOT, ROOT, MANY + i, (uint64_t)i * 10 * US);
        uuid = i == 7 ? thread_at(ROOT, MANY + i, 70 * US)->track_uuid : uuid;
        kymo_catalog_note_name(catalog, ROOT, MANY + i, "brief", t0 + (uint64_t)i * 10 * US);
        exit_at(ROOT, MANY + i, (uint64_t)i * 10 * US + 5 * US);
    }
    kymo_catalog_prune(catalog, t0);
    assert_true(is_written("brief"));
    write_changes(&version, NULL);
    kymo_catalog_prune(catalog, t0);
    assert_false(is_written("brief"));

    fork_at(ROOT, ROOT, MANY + 7, 71 * US);
    assert_int_equal(thread_at(0, MANY + 7, 72 * US)->track_uuid, uuid);
    assert_int_equal(thread_at(0, MANY + 8, 82 * US)->pid, ROOT);
}

TEST(a_fork_storm_evicts_only_its_own_user)
{
    kymo_catalog_note_user(catalog, ROOT, 1000, t0);
    kymo_catalog_note_user(catalog, OTHER, 1001, t0);
    fork_at(OTHER, CHILD, CHILD, 1 * US);
    kymo_catalog_note_exec(catalog, CHILD, "quiet", t0 + 2 * US);
    exit_at(CHILD, CHILD, 3 * US);

    uint64_t first_uuid = 0;
    size_t before = mallinfo2().uordblks;
    /* Each is the parent of the next, which must not keep the whole line. */
    for (pid_t i = 0; i < 100000; i++) {
        uint64_t at = (uint64_t)(i + 1) * 5 * US;
        fork_at(i ? MANY + i - 1 : ROOT, MANY + i, MANY + i, at);
        first_uuid = i ? first_uuid : process_at(MANY, at)->track_uuid;
        if (i)
            exit_at(MANY + i - 1, MANY + i - 1, at + US);
        if (i % 5000 == 4999)
            kymo_catalog_prune(catalog, 0);
    }
    kymo_catalog_prune(catalog, 0);
    assert_true(mallinfo2().uordblks < before + 8 * KYMO_MIB);
    assert_int_not_equal(process_at(MANY, 5 * US)->track_uuid, first_uuid);
    assert_string_equal(kymo_process_name(process_at(CHILD, 2 * US)), "quiet");
}

static size_t heap_bytes(void)
{
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

/* Each of so many users runs `each` short processes. Returns the heap that is left taken. */
static size_t storm(pid_t users, pid_t each)
{
    size_t before = heap_bytes();
    for (pid_t i = 0; i < users * each; i++) {
        uint64_t at = (uint64_t)(i + 1) * 5 * US;
        fork_at(ROOT, MANY + i, MANY + i, at);
        kymo_catalog_note_user(catalog, MANY + i, (uid_t)(2000 + i % users), t0 + at);
        exit_at(MANY + i, MANY + i, at + US);
        if (i % 4000 == 3999)
            kymo_catalog_prune(catalog, 0);
    }
    return heap_bytes() - before;
}

TEST(storms_of_many_users_share_one_limit_and_spare_a_quiet_user)
{
    kymo_catalog_limit_exited(catalog, 1);
    kymo_catalog_note_user(catalog, OTHER, 1001, t0);
    fork_at(OTHER, CHILD, CHILD, 1 * US);
    kymo_catalog_note_exec(catalog, CHILD, "quiet", t0 + 2 * US);
    exit_at(CHILD, CHILD, 3 * US);

    assert_true(storm(4, 16000) < 2 * kymo_catalog_user_share());
    assert_string_equal(kymo_process_name(process_at(CHILD, 2 * US)), "quiet");
}

TEST(a_sudden_storm_after_a_calm_is_held_to_the_share)
{
    enum {
        THREADS = 200000
    };
    /* An old exit that stays, as the parent of a living process. */
    t0 -= KYMO_MIN(t0 / 2, 30 * KYMO_SECOND);
    fork_at(OTHER, CHILD, CHILD, 1 * US);
    fork_at(CHILD, getpid(), getpid(), 2 * US);
    exit_at(CHILD, CHILD, 3 * US);

    size_t before = heap_bytes();
    for (pid_t i = 0; i < THREADS; i++) {
        uint64_t at = kymo_clock_now() - t0;
        fork_at(OTHER, OTHER, MANY + i, at);
        exit_at(OTHER, MANY + i, at);
        if (kymo_catalog_wants_prune(catalog))
            kymo_catalog_prune(catalog, 0);
    }
    assert_true(heap_bytes() < before + 2 * kymo_catalog_user_share());
}

TEST(each_source_pays_once_for_a_thread_that_it_keeps)
{
    fork_at(ROOT, ROOT, THREAD, 1 * US);
    struct kymo_thread *thread = thread_at(ROOT, THREAD, 2 * US);
    fork_at(ROOT, ROOT, MANY, 1 * US);
    size_t with_process = kymo_thread_charge(thread, 0);
    assert_int_equal(kymo_thread_charge(thread, 0), 0);
    assert_int_equal(kymo_thread_charge(thread_at(ROOT, ROOT, 2 * US), 0), 0);
    assert_int_equal(kymo_thread_charge(thread, 14), with_process);
    size_t alone = kymo_thread_charge(thread_at(ROOT, MANY, 2 * US), 0);
    assert_true(alone > sizeof(*thread) && with_process > 2 * alone + sizeof(struct kymo_process));
}

TEST(a_user_who_is_just_over_the_share_loses_just_the_oldest)
{
    t0 -= KYMO_MIN(t0 / 2, 20 * KYMO_SECOND);
    pid_t fitting = (pid_t)(kymo_catalog_user_share() / TASK_BYTES), count = fitting + 100;
    for (pid_t i = 0; i < count; i++) {
        fork_at(OTHER, OTHER, MANY + i, (uint64_t)(i + 1) * US);
        exit_at(OTHER, MANY + i, (uint64_t)(i + 2) * US);
    }
    size_t before = catalog->tasks.count;
    kymo_catalog_prune(catalog, 0);
    /* The process, which no kernel knows, is found to have exited too. */
    assert_in_range(before - catalog->tasks.count, 100, 110);
    assert_null(kymo_map_get(&catalog->tasks, MANY + 99));
    assert_non_null(kymo_map_get(&catalog->tasks, MANY + 110));
}

TEST(many_tasks_are_written_in_batches)
{
    enum {
        PROCESSES = 20000
    };
    for (pid_t i = 0; i < PROCESSES; i++)
        fork_at(ROOT, MANY + i, MANY + i, 1 * US);
    struct kymo_writer writer;
    uint64_t version = 0;
    assert_ok(kymo_writer_init(&writer, -1, "memory", KYMO_COMPRESS_NONE));
    kymo_catalog_write_changes(catalog, 0, true, &writer, &version);
    assert_ok(kymo_writer_flush(&writer));
    assert_true(writer.kept.size > 3 * KYMO_WRITER_BATCH);
    assert_true(writer.packets.capacity <= 2 * KYMO_WRITER_BATCH);

    /* A track for each process and for its thread. They have no names, and so no tree. */
    size_t packets = 0;
    for (struct kymo_cursor rest = kymo_cursor_over(writer.kept.data, writer.kept.size);
         kymo_cursor_left(&rest); packets++) {
        kymo_cursor_u8(&rest);
        assert_non_null(kymo_cursor_bytes(&rest, kymo_cursor_varint(&rest)));
    }
    assert_int_equal(packets, 2 * (1 + PROCESSES));
    kymo_writer_deinit(&writer);
}

TEST(outside_a_namespace_ids_are_the_same)
{
    assert_int_equal(kymo_catalog_outer_tid(catalog, getpid(), getpid(), kymo_clock_now()),
                     getpid());
    fork_at(ROOT, ROOT, THREAD, 1 * MS);
    assert_int_equal(kymo_catalog_outer_tid(catalog, ROOT, THREAD, t0 + 2 * MS), THREAD);
}

TEST(a_process_that_is_gone_is_believed_about_its_pid)
{
    fork_at(ROOT, MANY, MANY, 1 * US);
    assert_int_equal(kymo_catalog_outer_tid(catalog, MANY, MANY + 1, t0 + 2 * US), 0);
    kymo_catalog_note_own_pid(catalog, MANY, MANY, t0 + 2 * US);
    assert_int_equal(kymo_catalog_outer_tid(catalog, MANY, MANY + 1, t0 + 2 * US), MANY + 1);
    kymo_catalog_note_own_pid(catalog, MANY, 7, t0 + 2 * US);
    assert_int_equal(kymo_catalog_outer_tid(catalog, MANY, 7, t0 + 2 * US), MANY);
    assert_int_equal(kymo_catalog_outer_tid(catalog, MANY, 8, t0 + 2 * US), 0);
}

/*
 * Threads overlap in a namespace while other tasks take ids inside and outside it. The ids of a
 * few are caught. The rest must be translated rightly or not at all, and always on a quiet machine.
 */
TEST(inner_ids_are_never_translated_wrongly)
{
    enum {
        THREADS = 200
    };
    for (uint64_t round = 0, seed = 1; round < 200; round++) {
        set_up(NULL);
        bool quiet = round % 4 == 0;
        fork_at(ROOT, MANY, MANY, 1 * US);
        kymo_catalog_note_inner_tid(catalog, MANY, MANY, 1, t0 + 1 * US);
        pid_t outer[THREADS], inner[THREADS], next_outer = MANY, next_inner = 1;
        for (size_t i = 0; i < THREADS; i++) {
            pid_t others_inside = !quiet && !random_below(&seed, 4);
            next_outer += 1 + others_inside + (quiet ? 0 : (pid_t)random_below(&seed, 3));
            next_inner += 1 + others_inside;
            outer[i] = next_outer, inner[i] = next_inner;
            uint64_t at = (i + 1) * 100 * US;
            fork_at(MANY, MANY, outer[i], at);
            if (!random_below(&seed, 8))
                kymo_catalog_note_inner_tid(catalog, MANY, outer[i], inner[i], t0 + at);
            exit_at(MANY, outer[i], at + 60 * US + random_below(&seed, 500) * US);
        }
        for (size_t i = 0; i < THREADS; i++) {
            pid_t tid =
                kymo_catalog_outer_tid(catalog, MANY, inner[i], t0 + (i + 1) * 100 * US + 50 * US);
            if (tid != outer[i] && (tid || quiet))
                fail_msg("round %" PRIu64 ": %d became %d, not %d", round, inner[i], tid, outer[i]);
        }
    }
}

TEST(nothing_is_inferred_while_reports_lag)
{
    fork_at(ROOT, MANY, MANY, 1 * MS);
    kymo_catalog_note_inner_tid(catalog, MANY, MANY, 1, t0 + 1 * MS);
    fork_at(MANY, MANY, MANY + 5, 2 * MS);
    assert_int_equal(kymo_catalog_outer_tid(catalog, MANY, 3, t0 + 5 * MS), 0);

    exit_at(MANY, MANY + 5, 3 * MS);
    fork_at(MANY, MANY, MANY + 9, 4 * MS);
    exit_at(MANY, MANY + 9, 6 * MS);
    assert_int_equal(kymo_catalog_outer_tid(catalog, MANY, 3, t0 + 5 * MS), MANY + 9);
}

#define CASE(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

TEST(only_the_latest_programs_of_a_process_are_kept)
{
    fork_at(ROOT, CHILD, CHILD, 1 * US);
    for (uint64_t exec = 1; exec <= 70; exec++) {
        char name[8];
        (void)snprintf(name, sizeof(name), "p%d", (int)exec);
        kymo_catalog_note_exec(catalog, CHILD, name, t0 + exec * 10 * MS);
    }
    assert_int_equal(process_at(CHILD, 61 * MS)->exec_count, 6);
    kymo_catalog_prune(catalog, 0);
    assert_int_equal(process_at(CHILD, 61 * MS)->exec_count, 7);
    assert_int_equal(process_at(CHILD, 71 * MS)->exec_count, 7);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CASE(an_exec_is_a_new_entry_on_the_same_tracks),
        CASE(a_reused_id_is_a_new_entry),
        CASE(the_targets_pid_is_the_target_only_once),
        CASE(order_and_repeats_do_not_matter),
        CASE(an_orphan_stays_in_the_target_and_a_vouched_family_joins_it),
        CASE(arguments_are_kept_only_within_the_target),
        CASE(a_waiting_command_goes_by_what_it_will_run),
        CASE(a_reference_outlasts_pruning),
        CASE(an_exit_that_nobody_reported_is_noticed),
        CASE(a_thread_forgotten_under_churn_keeps_its_track),
        CASE(a_fork_storm_evicts_only_its_own_user),
        CASE(storms_of_many_users_share_one_limit_and_spare_a_quiet_user),
        CASE(a_sudden_storm_after_a_calm_is_held_to_the_share),
        CASE(each_source_pays_once_for_a_thread_that_it_keeps),
        CASE(a_user_who_is_just_over_the_share_loses_just_the_oldest),
        CASE(many_tasks_are_written_in_batches),
        CASE(outside_a_namespace_ids_are_the_same),
        CASE(a_process_that_is_gone_is_believed_about_its_pid),
        CASE(nothing_is_inferred_while_reports_lag),
        CASE(inner_ids_are_never_translated_wrongly),
        CASE(only_the_latest_programs_of_a_process_are_kept),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
