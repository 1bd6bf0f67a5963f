#include <linux/fs.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#include "tracee.h"

static struct tracee tracee;

static void assert_missing(struct kymo_binary *binary)
{
    assert_int_equal(binary->kind, KYMO_BINARY_MISSING);
    assert_string_equal(name_at(binary, address_of(PROGRAM("pie"), "outer")), "");
}

static void assert_tracee_is_named(void)
{
    const char *stack = stack_text(tracee.space, &tracee.sample);
    if (!strstr(stack, " middle outer main ") || !strstr(stack, " _start COMPLETE"))
        fail_msg("wrong stack:%s", stack);
}

enum {
    SLOTS = 48
};

/* For each page, the byte of the file that it starts with, plus 1; 0 if it is not mapped. */
struct model {
    struct kymo_space *space;
    uint64_t pages[SLOTS];
};

static void assert_matches(const struct model *model)
{
    for (uint64_t page = 0; page < SLOTS; page++) {
        uint64_t address = BASE + page * 4096 + page % 2 * 4095;
        const struct kymo_mapping *mapping = kymo_space_find(model->space, address);
        uint64_t found = mapping ? mapping->offset + (address & ~4095UL) - mapping->start + 1 : 0;
        assert_int_equal(found, model->pages[page]);
        if (mapping)
            assert_int_equal(kymo_space_resolve(model->space, address).address,
                             found - 1 + address % 4096);
    }
}

TEST(mappings_replace_split_and_fork_as_a_model_does)
{
    kymo_binary_unref(patterned_binary("a", 10));
    struct kymo_mapping_report report = report_of("a");
    struct model models[3] = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(models); i++)
        models[i].space = kymo_space_create(cache, DEAD_PID, getuid());

    uint64_t seed = 7;
    for (int step = 0; step < 3000; step++) {
        size_t index = random_below(&seed, 3), action = random_below(&seed, 40);
        struct model *model = &models[index], *other = &models[(index + 1) % 3];
        if (action == 0) {
            kymo_space_exec(model->space);
            memset(model->pages, 0, sizeof(model->pages));
        } else if (action < 5) {
            kymo_space_destroy(other->space);
            *other = *model;
            other->space = kymo_space_fork(model->space, DEAD_PID);
        } else {
            uint64_t first = random_below(&seed, SLOTS - 12), count = random_below(&seed, 12);
            report.start = BASE + first * 4096;
            report.size = count * 4096;
            report.offset = random_below(&seed, 1000) * 4096;
            assert_true(kymo_space_map(model->space, &report));
            for (uint64_t i = 0; i < count; i++)
                model->pages[first + i] = report.offset + i * 4096 + 1;
        }
        for (size_t i = 0; i < KYMO_COUNT(models); i++)
            assert_matches(&models[i]);
    }
    for (size_t i = 0; i < KYMO_COUNT(models); i++)
        kymo_space_destroy(models[i].space);
    kymo_image_cache_trim(cache);
    kymo_image_cache_trim(cache);
    assert_int_equal(kymo_image_cache_usage(cache).binaries, 0);
}

TEST(processes_share_a_binary_and_leave_nothing_behind)
{
    struct kymo_mapping_report report = report_of(PROGRAM("pie"));
    struct kymo_binary *first = binary_for(getpid(), getuid(), report);
    for (int i = 0; i < 10000; i++)
        assert_ptr_equal(binary_for(DEAD_PID + i % 8, getuid(), report), first);
    assert_int_equal(kymo_image_cache_usage(cache).descriptors, 1);

    remake_cache((struct kymo_image_options){ .descriptor_limit = 16 });
    report.path = "/absent";
    for (report.inode = 1; report.inode < 2000; report.inode++)
        binary_for(DEAD_PID, getuid(), report);
    assert_in_range(kymo_image_cache_usage(cache).binaries, 1, 64);
}

TEST(a_process_that_is_gone_is_named)
{
    struct kymo_binary *binary = binary_for(DEAD_PID, getuid(), report_of(PROGRAM("pie")));
    assert_string_equal(name_at(binary, address_of(PROGRAM("pie"), "outer")), "outer");
}

TEST(a_file_deleted_or_replaced_after_it_was_seen_is_named)
{
    static const char *const changes[] = { "rm p", "cp " PROGRAM("static") " q && mv q p",
                                           "touch p", "mv p q", "cp " PROGRAM("static") " p" };
    for (size_t i = 0; i < KYMO_COUNT(changes); i++) {
        assert_true(shell("rm -f p q && cp %s p", PROGRAM("pie")));
        tracee_start(&tracee, (const char *[]){ "./p", NULL });
        tracee_sample(&tracee);
        tracee_kill(&tracee);
        assert_true(shell("%s", changes[i]));
        assert_tracee_is_named();
        kymo_space_destroy(tracee.space);
    }
}

TEST(a_deleted_program_is_named_while_it_runs)
{
    assert_true(shell("cp %s p", PROGRAM("pie")));
    tracee_start(&tracee, (const char *[]){ "./p", NULL });
    tracee_sample(&tracee);
    kymo_space_destroy(tracee.space);
    remake_cache((struct kymo_image_options){ 0 });
    assert_true(shell("rm p && cp %s p", PROGRAM("static")));

    tracee.space = kymo_space_create(cache, tracee.pid, getuid());
    assert_ok(kymo_space_load(tracee.space));
    assert_tracee_is_named();
    tracee_end(&tracee);
}

TEST(a_file_that_was_gone_first_gives_no_names)
{
    assert_true(shell("cp %s p", PROGRAM("pie")));
    struct kymo_mapping_report report = report_of("p");
    assert_true(shell("mv p kept && cp %s p", PROGRAM("pointers")));
    assert_missing(binary_for(DEAD_PID, getuid(), report));
    assert_true(shell("rm p"));
    assert_missing(binary_for(DEAD_PID, getuid(), report));
    assert_string_equal(binary_for(DEAD_PID, getuid(), report)->path, report.path);
}

TEST(a_reused_inode_number_gives_no_names)
{
    assert_true(shell("cp %s p", PROGRAM("pie")));
    struct kymo_mapping_report report = report_of("p");
    int fd = open("p", O_RDONLY | O_CLOEXEC);
    long generation = 0;
    bool has_generations = ioctl(fd, FS_IOC_GETVERSION, &generation) == 0;
    close(fd);
    if (has_generations) {
        report.generation = (uint32_t)generation ^ 0x10001;
        assert_missing(binary_for(DEAD_PID, getuid(), report));
    }
    report.generation = (uint32_t)generation;
    assert_int_equal(binary_for(DEAD_PID, getuid(), report)->kind, KYMO_BINARY_FILE);
}

TEST(a_file_overwritten_in_place_never_gives_the_new_names)
{
    assert_true(shell("cp %s p", PROGRAM("pie")));
    struct kymo_mapping_report report = report_of("p");
    uint64_t outer = address_of("p", "outer");
    struct kymo_binary *loaded = kymo_binary_ref(binary_for(DEAD_PID, getuid(), report));
    assert_string_equal(name_at(loaded, outer), "outer");

    assert_true(shell("cat %s > p && touch -d yesterday p", PROGRAM("static")));
    struct kymo_binary *unloaded = kymo_binary_ref(binary_for(DEAD_PID, getuid(), report));
    assert_ptr_not_equal(unloaded, loaded);
    assert_true(shell("cat %s > p", PROGRAM("fixed")));
    assert_string_equal(name_at(loaded, outer), "outer");
    assert_string_equal(name_at(unloaded, address_of(PROGRAM("fixed"), "outer")), "");

    report.time_ns = kymo_clock_now() - 5 * KYMO_SECOND;
    assert_missing(binary_for(DEAD_PID, getuid(), report));
    report.time_ns = kymo_clock_now();
    assert_int_equal(binary_for(DEAD_PID, getuid(), report)->kind, KYMO_BINARY_FILE);
    kymo_binary_unref(loaded);
    kymo_binary_unref(unloaded);
}

TEST(an_equal_size_and_build_id_do_not_make_a_file_the_same)
{
    assert_true(shell("objcopy %s p && touch -d yesterday p && "
                      "objcopy --redefine-sym outer=other p q",
                      PROGRAM("pie")));
    uint64_t outer = address_of("p", "outer");
    struct kymo_binary *old = kymo_binary_ref(binary_for(DEAD_PID, getuid(), report_of("p")));
    assert_true(shell("cp q p"));
    assert_string_equal(name_at(binary_for(DEAD_PID, getuid(), report_of("p")), outer), "other");
    assert_string_equal(name_at(old, outer), "");
    kymo_binary_unref(old);
}

TEST(a_fifo_or_a_device_is_never_opened)
{
    assert_int_equal(mkfifo("pipe", 0600), 0);
    static const char *const paths[] = { "pipe", "/dev/null", "." };
    for (size_t i = 0; i < KYMO_COUNT(paths); i++) {
        struct kymo_mapping_report report = report_of(paths[i]);
        report.size = 4096;
        assert_missing(binary_for(getpid(), getuid(), report));
    }
}

TEST(a_recording_from_elsewhere_is_checked_by_build_id)
{
    assert_true(shell("mkdir -p root/bin other && cp %s root/bin/p && ln -s /bin/p root/link && "
                      "ln -s %s root/out && cp %s other/x",
                      PROGRAM("pie"), PROGRAM("pie"), PROGRAM("fixed")));
    struct kymo_binary *pie = open_binary(PROGRAM("pie")), *fixed = open_binary(PROGRAM("fixed"));
    struct kymo_build_id pie_id = pie->build_id, fixed_id = fixed->build_id;
    kymo_binary_unref(pie);
    kymo_binary_unref(fixed);
    remake_cache((struct kymo_image_options){ .root = "root",
                                              .folders = (const char *[]){ "other", NULL } });

    struct kymo_mapping_report report = { BASE, 0x2000, .path = "/link", .build_id = pie_id };
    uint64_t outer = address_of(PROGRAM("pie"), "outer");
    assert_string_equal(name_at(binary_for(0, 0, report), outer), "outer");
    report.path = "/out";
    assert_missing(binary_for(0, 0, report));

    report.path = "/bin/p";
    report.build_id.bytes[0] ^= 1;
    assert_missing(binary_for(0, 0, report));
    assert_memory_equal(&binary_for(0, 0, report)->build_id, &report.build_id, sizeof(pie_id));
    report.build_id = fixed_id;
    outer = address_of(PROGRAM("fixed"), "outer");
    assert_string_equal(name_at(binary_for(0, 0, report), outer), "outer");
}

TEST(paths_are_opened_with_the_rights_of_the_process)
{
    skip_unless(geteuid() == 0, "root");
    assert_true(shell("chmod 755 . && strip -o p %s && objcopy --only-keep-debug %s p.debug && "
                      "objcopy --add-gnu-debuglink=p.debug p && cp p secret && "
                      "chmod 640 p.debug secret && chmod 755 p",
                      PROGRAM("pie"), PROGRAM("pie")));
    uint64_t outer = address_of(PROGRAM("pie"), "outer");
    struct kymo_binary *binary = binary_for(DEAD_PID, NOBODY, report_of("p"));
    assert_int_equal(binary->kind, KYMO_BINARY_FILE);
    assert_string_equal(name_at(binary, outer), "");

    struct kymo_mapping_report report = report_of("secret");
    report.inode = 0;
    report.build_id = binary->build_id;
    assert_missing(binary_for(DEAD_PID, NOBODY, report));
    assert_string_equal(name_at(binary_for(DEAD_PID, 0, report), outer), "outer");

    assert_true(shell("cp p shared && chmod 644 p.debug"));
    assert_string_equal(name_at(binary_for(DEAD_PID, NOBODY, report_of("shared")), outer), "outer");
}

/* Runs a script in a mount namespace where the folder "inner" is a file system of its own. */
static void start_in_namespace(const char *script)
{
    skip_unless(shell("mkdir inner && unshare -m true"), "the right to make a mount namespace");
    char whole[1024];
    (void)snprintf(whole, sizeof(whole), "mount -t tmpfs none inner && cd inner && %s", script);
    tracee_start(&tracee, (const char *[]){ "unshare", "-m", "sh", "-c", whole, NULL });
    tracee_sample(&tracee);
}

TEST(another_mount_namespace_is_named_after_it_is_gone)
{
    start_in_namespace("cp " PROGRAM("pie") " p && exec ./p");
    tracee_kill(&tracee);
    assert_tracee_is_named();
    kymo_space_destroy(tracee.space);
}

TEST(an_overlay_is_named)
{
    start_in_namespace("mkdir up work all ../low && cp " PROGRAM(
        "pie") " ../low/p && "
               "mount -t overlay -o lowerdir=../low,upperdir=up,workdir=work none all && "
               "exec all/p");
    assert_tracee_is_named();
    tracee_end(&tracee);
}

TEST(a_child_that_is_gone_is_found_in_its_parents_root)
{
    start_in_namespace(
        "mkdir bin && cp " PROGRAM("static") " p && cp " PROGRAM("pie") " bin/child"
                                                                        " && exec chroot . /p");
    assert_tracee_is_named();
    char path[64];
    (void)snprintf(path, sizeof(path), "/proc/%d/root/bin/child", tracee.pid);
    struct kymo_mapping_report report = report_of(path);
    report.path = "/bin/child";

    struct kymo_space *child = kymo_space_fork(tracee.space, DEAD_PID);
    kymo_space_exec(child);
    assert_true(kymo_space_map(child, &report));
    struct kymo_frame frame = kymo_space_resolve(child, BASE + address_of(PROGRAM("pie"), "outer"));
    assert_string_equal(name_at(frame.binary, frame.address), "outer");
    kymo_space_destroy(child);
    tracee_end(&tracee);
}

static struct kymo_binary *jit_of(struct kymo_space *space)
{
    assert_true(
        kymo_space_map(space, &(struct kymo_mapping_report){ BASE, 4096, .path = "//anon" }));
    struct kymo_frame frame = kymo_space_resolve(space, BASE + 1);
    assert_int_equal(frame.binary->kind, KYMO_BINARY_JIT);
    assert_int_equal(frame.address, BASE + 1);
    return frame.binary;
}

/* A cache whose root is the test's folder, and the JIT of a process there. */
#define JIT_MAP "tmp/perf-2147483632.map"
static struct kymo_binary *start_jit(uid_t user)
{
    assert_true(shell("chmod 755 . && mkdir -p tmp"));
    remake_cache((struct kymo_image_options){ .root = "." });
    tracee.space = kymo_space_create(cache, DEAD_PID, user);
    struct kymo_mapping_report first = { 4096, 4096, .path = "", .time_ns = kymo_clock_now() };
    assert_true(kymo_space_map(tracee.space, &first));
    return jit_of(tracee.space);
}

static void append_to_map(const char *text)
{
    write_file(JIT_MAP, O_APPEND, text, strlen(text));
}

TEST(a_jit_map_is_followed_as_it_grows)
{
    struct kymo_binary *jit = start_jit(getuid());
    assert_string_equal(name_at(jit, 0x1000), "");
    append_to_map("1000 20 JS:*first /a b.js:1\nrubbish\n0x1020 0x10 py::second\n2000 10 unfini");
    assert_string_equal(name_at(jit, 0x101f), "JS:*first /a b.js:1");
    assert_string_equal(name_at(jit, 0x1020), "py::second");
    assert_string_equal(name_at(jit, 0x1030), "");
    assert_string_equal(name_at(jit, 0x2000), "");
    append_to_map("shed\nff0 20 newer@1\n");
    assert_string_equal(name_at(jit, 0x2000), "unfinished");
    assert_string_equal(name_at(jit, 0x1000), "newer@1");

    size_t bytes = kymo_image_cache_usage(cache).bytes;
    for (int i = 0; i < 2000; i++)
        append_to_map("3000 10 recompiled\n");
    append_to_map("3000 8 last\n");
    assert_string_equal(name_at(jit, 0x3000), "last");
    assert_string_equal(name_at(jit, 0x1000), "newer@1");
    assert_true(kymo_image_cache_usage(cache).bytes > bytes + 32000);

    write_file(JIT_MAP, O_TRUNC, "3000 8 again\n", 13);
    assert_string_equal(name_at(jit, 0x3000), "again");
    assert_string_equal(name_at(jit, 0x1000), "");
    kymo_space_destroy(tracee.space);
}

TEST(a_stale_or_foreign_jit_map_is_ignored)
{
    assert_true(
        shell("mkdir tmp && echo '1000 20 old' > %s && touch -d yesterday %s", JIT_MAP, JIT_MAP));
    struct kymo_binary *jit = start_jit(getuid());
    assert_string_equal(name_at(jit, 0x1000), "");
    if (geteuid() == 0) {
        assert_true(shell("chown %d %s && touch %s", NOBODY, JIT_MAP, JIT_MAP));
        assert_string_equal(name_at(jit, 0x1000), "");
    }
    assert_true(shell("rm %s && mkfifo %s", JIT_MAP, JIT_MAP));
    assert_string_equal(name_at(jit, 0x1000), "");
    assert_true(shell("rm %s && echo '1000 20 own' > %s", JIT_MAP, JIT_MAP));
    assert_string_equal(name_at(jit, 0x1000), "own");
    kymo_space_destroy(tracee.space);
}

TEST(a_jit_map_is_found_inside_a_container)
{
    skip_unless(shell("unshare -mpf true"), "the right to make namespaces");
    /* NOLINTNEXTLINE(cert-env33-c): the test's own command */
    FILE *container = popen("unshare -mpf sh -c 'read pid rest < /proc/self/stat && "
                            "mount -t tmpfs none /tmp && echo 1000 20 inside > /tmp/perf-1.map && "
                            "echo $pid > new && mv new pid && exec cat'",
                            "w");
    assert_true(shell("timeout 60 sh -c 'until [ -e pid ]; do sleep 0.01; done'"));
    assert_ok(kymo_file_read(AT_FDCWD, "pid", 100, &scratch));
    pid_t pid = (pid_t)strtol(kymo_buffer_text(&scratch), NULL, 10);

    struct kymo_space *space = kymo_space_create(cache, pid, getuid());
    struct kymo_binary *jit = jit_of(space);
    pclose(container);
    assert_string_equal(name_at(jit, 0x1000), "inside");
    kymo_space_destroy(space);
}

TEST(a_jit_map_is_read_as_far_as_its_limits)
{
    struct kymo_binary *jit = start_jit(getuid());
    assert_true(shell("printf '1000 10 %%065527d\\n2000 10 %%065528d\\n' 0 0 >%s", JIT_MAP));
    assert_int_equal(strlen(name_at(jit, 0x1000)), 65535 - strlen("1000 10 "));
    assert_string_equal(name_at(jit, 0x2000), "");

    /* It is read 64 KiB at a time, so that much more may be used. */
    assert_int_equal(truncate(JIT_MAP, 512 * KYMO_MIB - 16), 0);
    append_to_map("\n3000 10 within\n");
    assert_int_equal(truncate(JIT_MAP, 512 * KYMO_MIB + 64 * KYMO_KIB), 0);
    append_to_map("\n4000 10 beyond\n");
    assert_string_equal(name_at(jit, 0x3000), "within");
    assert_string_equal(name_at(jit, 0x4000), "");
    kymo_space_destroy(tracee.space);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CACHE_TEST(mappings_replace_split_and_fork_as_a_model_does),
        CACHE_TEST(processes_share_a_binary_and_leave_nothing_behind),
        CACHE_TEST(a_process_that_is_gone_is_named),
        CACHE_TEST(a_file_deleted_or_replaced_after_it_was_seen_is_named),
        CACHE_TEST(a_deleted_program_is_named_while_it_runs),
        CACHE_TEST(a_file_that_was_gone_first_gives_no_names),
        CACHE_TEST(a_reused_inode_number_gives_no_names),
        CACHE_TEST(a_file_overwritten_in_place_never_gives_the_new_names),
        CACHE_TEST(an_equal_size_and_build_id_do_not_make_a_file_the_same),
        CACHE_TEST(a_fifo_or_a_device_is_never_opened),
        CACHE_TEST(a_recording_from_elsewhere_is_checked_by_build_id),
        CACHE_TEST(paths_are_opened_with_the_rights_of_the_process),
        CACHE_TEST(another_mount_namespace_is_named_after_it_is_gone),
        CACHE_TEST(an_overlay_is_named),
        CACHE_TEST(a_child_that_is_gone_is_found_in_its_parents_root),
        CACHE_TEST(a_jit_map_is_followed_as_it_grows),
        CACHE_TEST(a_stale_or_foreign_jit_map_is_ignored),
        CACHE_TEST(a_jit_map_is_found_inside_a_container),
        CACHE_TEST(a_jit_map_is_read_as_far_as_its_limits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
