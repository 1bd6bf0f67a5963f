/* Mappings over time, and the tables that keep the stacks unwound against them. */
#include <signal.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "base/units.h"
#include "sources/perf/mappings.h"
#include "sources/perf/stack_table.h"
#include "unit.h"

#define CODE 0x400000

static struct kymo_image_cache *cache;

static void map(struct kymo_mappings *mappings, pid_t pid, uint64_t time_ns, const char *path)
{
    struct kymo_perf_record record = {
        .type = PERF_RECORD_MMAP2,
        .pid = pid,
        .time_ns = time_ns,
        .mmap = { CODE, 0x1000, .inode = path[1] != '/', .executable = true, .path = path },
    };
    kymo_mappings_apply(mappings, &record);
}

/* A fork by `parent`, an exec or an exit. */
static void happen(struct kymo_mappings *mappings, uint32_t type, pid_t pid, uint64_t time_ns,
                   pid_t parent)
{
    struct kymo_perf_record record = { type,    PERF_RECORD_MISC_COMM_EXEC, pid, pid,
                                       time_ns, .other = { parent, parent } };
    kymo_mappings_apply(mappings, &record);
}

static const char *mapped(struct kymo_mappings *mappings, pid_t pid, uint64_t time_ns)
{
    const struct kymo_mapping *mapping =
        kymo_space_find(kymo_mappings_space(mappings, pid, time_ns), CODE);
    return mapping && mapping->binary ? mapping->binary->path : "nothing";
}

TEST(a_space_is_that_of_its_own_moment)
{
    struct kymo_mappings *mappings = kymo_mappings_create(cache, NULL);
    map(mappings, 10, 100, "/gone/shell");
    happen(mappings, PERF_RECORD_FORK, 11, 200, 10);
    happen(mappings, PERF_RECORD_COMM, 11, 300, 0);
    map(mappings, 11, 310, "/gone/first");
    map(mappings, 11, 400, "/gone/second");
    happen(mappings, PERF_RECORD_EXIT, 11, 500, 10);
    happen(mappings, PERF_RECORD_FORK, 11, 600, 12);

    assert_string_equal(mapped(mappings, 10, 700), "/gone/shell");
    assert_string_equal(mapped(mappings, 11, 150), "nothing");
    assert_string_equal(mapped(mappings, 11, 250), "/gone/shell");
    assert_string_equal(mapped(mappings, 11, 350), "/gone/first");
    assert_string_equal(mapped(mappings, 11, 550), "/gone/second");
    assert_string_equal(mapped(mappings, 11, 650), "nothing");

    kymo_mappings_prune(mappings, 350, false);
    assert_string_equal(mapped(mappings, 11, 250), "nothing");
    assert_string_equal(mapped(mappings, 11, 350), "/gone/first");
    kymo_mappings_destroy(mappings);
}

TEST(a_jit_that_maps_its_memory_again_keeps_one_space)
{
    struct kymo_mappings *mappings = kymo_mappings_create(cache, NULL);
    for (uint64_t time_ns = 1; time_ns < 100; time_ns++)
        map(mappings, 10, time_ns, "//anon");
    assert_int_equal(kymo_mappings_count(mappings), 1);
    kymo_mappings_destroy(mappings);
}

static void end_child(pid_t child)
{
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
}

static pid_t start_child(struct kymo_mappings *mappings)
{
    pid_t child = fork();
    if (child == 0)
        _exit(pause());
    happen(mappings, PERF_RECORD_FORK, child, kymo_clock_now(), getpid());
    return child;
}

TEST(a_process_is_forgotten_once_it_is_gone_whether_or_not_its_exit_was_seen)
{
    struct kymo_target target = { .kind = KYMO_TARGET_PROCESS, .pid = getpid() };
    struct kymo_catalog *catalog;
    assert_ok(kymo_catalog_create(&target, &catalog));
    struct kymo_mappings *mappings = kymo_mappings_create(cache, catalog);
    pid_t seen = start_child(mappings), unseen = start_child(mappings);
    pid_t headless = start_child(mappings);
    assert_non_null(kymo_space_find(kymo_mappings_space(mappings, seen, kymo_clock_now()),
                                    (uintptr_t)start_child));

    end_child(seen);
    end_child(unseen);
    uint64_t exit_ns = kymo_clock_now();
    happen(mappings, PERF_RECORD_EXIT, seen, exit_ns, 0);
    happen(mappings, PERF_RECORD_EXIT, headless, exit_ns, 0);
    kymo_mappings_prune(mappings, exit_ns, false);
    assert_int_equal(kymo_mappings_count(mappings), 4);
    kymo_mappings_prune(mappings, exit_ns + 1, false);
    assert_int_equal(kymo_mappings_count(mappings), 3);

    end_child(headless);
    kymo_mappings_prune(mappings, kymo_clock_now(), true);
    kymo_mappings_prune(mappings, kymo_clock_now() + 1, false);
    assert_int_equal(kymo_mappings_count(mappings), 1);
    kymo_mappings_destroy(mappings);
    kymo_catalog_destroy(catalog);
}

TEST(places_in_one_function_share_a_frame_and_equal_stacks_are_kept_once)
{
    struct kymo_space *space = kymo_space_create(cache, getpid(), geteuid());
    assert_ok(kymo_space_load(space));
    struct kymo_stack_table *table = kymo_stack_table_create();
    struct kymo_frame frames[] = { kymo_space_resolve(space, (uintptr_t)start_child + 1),
                                   { NULL, 0x1234 } };
    const struct kymo_stack *stack = kymo_stack_table_add(table, frames, 2, KYMO_STACK_COMPLETE);
    frames[0].address++;
    assert_ptr_equal(kymo_stack_table_add(table, frames, 2, KYMO_STACK_COMPLETE), stack);
    const struct kymo_stack *cut = kymo_stack_table_add(table, frames, 2, KYMO_STACK_CUT);
    kymo_space_destroy(space);

    assert_true(stack->depth == 2 && !stack->frames[0]->name);
    assert_int_equal(stack->frames[0]->address, 0x1234);
    assert_string_equal(stack->frames[1]->name, "start_child");
    assert_true(cut->depth == 3 && cut->id != stack->id && cut->frames[2] == stack->frames[1]);
    assert_string_equal(cut->frames[0]->name, "[cut]");
    kymo_stack_table_unref(table);
}

TEST(a_table_is_replaced_at_its_limit_and_lasts_as_long_as_a_block_needs_it)
{
    struct kymo_stack_table *table = kymo_stack_table_create();
    struct kymo_stack_table *held = kymo_stack_table_ref(table);
    const struct kymo_stack *first =
        kymo_stack_table_add(table, &(struct kymo_frame){ NULL, 7 }, 1, KYMO_STACK_COMPLETE);
    size_t grown = 0;
    for (uint64_t address = 8; address < 100000; address++) {
        struct kymo_frame frame = { NULL, address };
        const struct kymo_stack *stack =
            kymo_stack_table_add(table, &frame, 1, KYMO_STACK_COMPLETE);
        assert_in_range(stack->id, 1, 1000);
        grown += kymo_stack_table_take_growth(table);
        kymo_stack_table_renew(&table, 64 * KYMO_KIB);
    }
    assert_in_range(grown / 100000, sizeof(struct kymo_stack_frame), 100);
    assert_int_equal(first->frames[0]->address, 7);
    assert_int_equal(kymo_stack_table_identity(table).lineage,
                     kymo_stack_table_identity(held).lineage);
    assert_int_not_equal(kymo_stack_table_identity(table).serial,
                         kymo_stack_table_identity(held).serial);
    kymo_stack_table_unref(held);
    kymo_stack_table_unref(table);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_space_is_that_of_its_own_moment),
        cmocka_unit_test(a_jit_that_maps_its_memory_again_keeps_one_space),
        cmocka_unit_test(a_process_is_forgotten_once_it_is_gone_whether_or_not_its_exit_was_seen),
        cmocka_unit_test(places_in_one_function_share_a_frame_and_equal_stacks_are_kept_once),
        cmocka_unit_test(a_table_is_replaced_at_its_limit_and_lasts_as_long_as_a_block_needs_it),
    };
    assert_ok(kymo_image_cache_create(NULL, &cache));
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    kymo_image_cache_destroy(cache);
    return failed;
}
