#include <dirent.h>
#include <ftw.h>
#include <sys/resource.h>

#include "base/file.h"
#include "recorder/dump_folder.h"
#include "unit.h"

enum {
    DUMP_BYTES = 10000
};

static char path[PATH_MAX];
static struct kymo_user owner;
static struct kymo_dump_folder folder;
static uint64_t time_ns;

/* Room for four dumps. */
static int open_folder(KYMO_UNUSED void **state)
{
    strcpy(path, "dumps-XXXXXX");
    assert_non_null(mkdtemp(path));
    owner = (struct kymo_user){ .uid = geteuid(), .gid = getegid() };
    assert_ok(kymo_dump_folder_init(&folder, path, DUMP_BYTES * 9 / 2, &owner));
    return 0;
}

static int remove_entry(const char *name, KYMO_UNUSED const struct stat *status,
                        KYMO_UNUSED int kind, KYMO_UNUSED struct FTW *walk)
{
    return remove(name);
}

static int remove_folder(KYMO_UNUSED void **state)
{
    kymo_dump_folder_deinit(&folder);
    return nftw(path, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static void save(const char *triggers, uid_t user, bool complete)
{
    static const char body[DUMP_BYTES];
    int fd;
    const char *name;
    assert_ok(folder.destination.open(&folder.destination, &fd, &name));
    assert_true(kymo_fd_write_all(fd, body, sizeof(body)));
    kymo_dump_folder_name(&folder, time_ns += KYMO_SECOND, triggers, user);
    assert_int_equal(faccessat(folder.dir, folder.name, F_OK, 0), -1);
    assert_ok(folder.destination.close(&folder.destination, complete));
}

/* What follows the time in each name, oldest first. */
static void assert_holds(const char *expected)
{
    struct dirent **entries;
    struct kymo_buffer found = { 0 };
    int count = scandir(path, &entries, NULL, alphasort);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name, *time_end = strstr(name, "Z-");
        if (time_end)
            kymo_buffer_printf(&found, "%.*s ", (int)strcspn(time_end + 2, "."), time_end + 2);
        else if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0)
            kymo_buffer_printf(&found, "%s ", name);
        free(entries[i]);
    }
    free(entries);
    assert_string_equal(kymo_buffer_text(&found), expected);
    kymo_buffer_deinit(&found);
}

TEST(an_incomplete_dump_leaves_nothing)
{
    save("app", 0, false);
    assert_holds("");
}

TEST(the_newest_of_each_trigger_goes_last)
{
    save("crash", 0, true);
    save("memory+oom", 0, true);
    for (int i = 0; i < 5; i++)
        save("memory", 0, true);
    assert_holds("crash memory+oom memory memory ");
    save("app", 0, true);
    save("snap", 0, true);
    assert_holds("memory+oom memory app snap ");
}

TEST(a_user_pushes_out_only_their_own)
{
    save("app", 0, true);
    save("app", 0, true);
    for (int i = 0; i < 6; i++)
        save("app", 4321, true);
    assert_holds("app app app-uid4321 app-uid4321 ");
}

TEST(files_that_only_look_like_dumps_stay)
{
    static const char *const names[] = { "kymo-19700101T000000.000Z-mine.pftrace", "notes" };
    for (size_t i = 0; i < KYMO_COUNT(names); i++) {
        int fd = openat(folder.dir, names[i], O_WRONLY | O_CREAT, 0600);
        assert_int_equal(ftruncate(fd, (off_t)DUMP_BYTES * 10), 0);
        close(fd);
    }
    for (int i = 0; i < 6; i++)
        save("app", 0, true);
    assert_holds("mine app app app app notes ");
}

static void *save_aside(KYMO_UNUSED void *unused)
{
    save("app", 0, true);
    return NULL;
}

TEST(dumps_are_saved_and_removed_with_no_descriptor_left)
{
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    int first_free = dup(folder.dir);
    close(first_free);
    assert_int_equal(
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){ (rlim_t)first_free, limit.rlim_max }), 0);
    for (int i = 0; i < 6; i++) {
        assert_int_equal(dup(folder.dir), -1);
        pthread_t thread;
        assert_ok(kymo_thread_start("save", save_aside, NULL, &thread));
        pthread_join(thread, NULL);
    }
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_holds("app app app app ");
}

TEST(one_recorder_to_a_folder)
{
    struct kymo_dump_folder second;
    assert_error(kymo_dump_folder_init(&second, path, 1, &owner), "another kymo watch");
    kymo_dump_folder_deinit(&second);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, open_folder, remove_folder)

int main(void)
{
    const struct CMUnitTest tests[] = {
        IN_FOLDER(an_incomplete_dump_leaves_nothing),
        IN_FOLDER(the_newest_of_each_trigger_goes_last),
        IN_FOLDER(a_user_pushes_out_only_their_own),
        IN_FOLDER(files_that_only_look_like_dumps_stay),
        IN_FOLDER(dumps_are_saved_and_removed_with_no_descriptor_left),
        IN_FOLDER(one_recorder_to_a_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
