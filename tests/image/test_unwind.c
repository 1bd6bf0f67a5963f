#include "tracee.h"

static struct tracee tracee;

static void assert_has(const char *stack, const char *part)
{
    if (!strstr(stack, part))
        fail_msg("no \"%s\" in:%s", part, stack);
}

/* Steps until the stack starts with `function`, and returns it. */
static const char *step_into(const char *function)
{
    const char *stack;
    do {
        assert_true(tracee_step(&tracee));
        tracee_sample(&tracee);
        stack = stack_text(tracee.space, &tracee.sample);
    } while (strncmp(stack, function, strlen(function)) != 0);
    return stack;
}

/* Checks the stack at every instruction between the two stops, and that some held each of `seen`.
 */
static void step_through(const char *program, const char *const *seen)
{
    static const char *const always_seen[] = { " leaf with_alloca realigned middle ",
                                               " leaf on_signal ", " [vdso] " };
    skip_unless(access(program, X_OK) == 0, "this linker");
    tracee_start(&tracee, (const char *[]){ program, NULL });

    KYMO_AUTO_BUFFER struct kymo_buffer all = { 0 };
    while (tracee_step(&tracee)) {
        tracee_sample(&tracee);
        const char *stack = stack_text(tracee.space, &tracee.sample);
        assert_has(stack, " middle outer main ");
        assert_has(stack, " _start COMPLETE");
        if (strstr(stack, " with_alloca "))
            assert_has(stack, " with_alloca realigned middle ");
        kymo_buffer_printf(&all, "%s\n", stack);
    }
    for (size_t i = 0; i < KYMO_COUNT(always_seen); i++)
        assert_has(kymo_buffer_text(&all), always_seen[i]);
    for (; seen && *seen; seen++)
        assert_has(kymo_buffer_text(&all), *seen);
    tracee_end(&tracee);
}

static const char *const libc_stub[] = { " clock_getres@plt middle ", NULL };
static const char *const own_stub[] = { " leaf@plt with_alloca ", NULL };

TEST(position_independent)
{
    step_through(PROGRAM("pie"), libc_stub);
}

TEST(fixed_address)
{
    step_through(PROGRAM("fixed"), libc_stub);
}

TEST(statically_linked)
{
    step_through(PROGRAM("static"), NULL);
}

TEST(shared_library)
{
    step_through(PROGRAM("shared"), own_stub);
}

TEST(linked_by_gold)
{
    step_through(PROGRAM("gold"), own_stub);
}

TEST(linked_by_lld)
{
    step_through(PROGRAM("lld"), own_stub);
}

TEST(with_frame_pointers)
{
    step_through(PROGRAM("pointers"), libc_stub);
}

TEST(with_debug_frame_alone)
{
    step_through(PROGRAM("debug-frame"), libc_stub);
}

TEST(frame_pointers_serve_where_there_is_no_cfi)
{
    tracee_start(&tracee, (const char *[]){ PROGRAM("no-cfi"), NULL });
    size_t in_leaf = 0;
    while (tracee_step(&tracee)) {
        tracee_sample(&tracee);
        const char *stack = stack_text(tracee.space, &tracee.sample);
        /* Nothing but CFI can describe the few instructions that realign a stack. */
        if (strncmp(stack, " realigned ", strlen(" realigned ")) == 0)
            continue;
        assert_has(stack, " middle outer main ");
        assert_has(stack, " _start COMPLETE");
        if (strncmp(stack, " leaf ", strlen(" leaf ")) == 0 && ++in_leaf)
            assert_true(strstr(stack, " leaf with_alloca ") || strstr(stack, " leaf on_signal "));
    }
    assert_true(in_leaf > 0);
    tracee_end(&tracee);
}

#ifdef __x86_64__
TEST(a_leaf_with_neither_cfi_nor_frame_pointer_is_left_by_its_return_address)
{
    tracee_start(&tracee, (const char *[]){ PROGRAM("bare"), NULL });
    step_into(" on_signal ");
    const char *stack = step_into(" leaf ");
    assert_has(stack, " leaf on_signal ");
    assert_has(stack, " _start COMPLETE");
    tracee_end(&tracee);
}

TEST(musl_has_no_cfi_and_is_unwound)
{
    skip_unless(shell("musl-gcc -O2 -static -o p %1$s/calls.c %1$s/leaf.c",
                      KYMO_TESTS_DIR "/programs/image"),
                "musl-gcc");
    tracee_start(&tracee, (const char *[]){ "./p", NULL });
    tracee_sample(&tracee);
    assert_has(stack_text(tracee.space, &tracee.sample), " raise middle outer main ");
    const char *stack = step_into(" on_signal ");
    assert_has(stack, " raise middle outer main ");
    assert_has(stack, " COMPLETE");
    tracee_end(&tracee);
}

TEST(a_thread_inside_sigreturn_is_unwound)
{
    tracee_start(&tracee, (const char *[]){ PROGRAM("static"), NULL });
    step_into(" __restore_rt ");
    tracee.sample.registers.pc += 9; /* past its mov and its syscall */
    assert_has(stack_text(tracee.space, &tracee.sample), "raise middle outer main ");
    tracee_end(&tracee);
}
#endif

TEST(a_stripped_program_keeps_its_frames_and_build_id)
{
    tracee_start(&tracee, (const char *[]){ PROGRAM("stripped"), "20", NULL });
    tracee_sample(&tracee);
    struct kymo_frame frames[64];
    enum kymo_stack_end end;
    size_t count = kymo_unwind(tracee.space, &tracee.sample, frames, KYMO_COUNT(frames), &end);
    assert_int_equal(end, KYMO_STACK_COMPLETE);

    size_t own = 0;
    for (size_t i = 0; i < count; i++) {
        if (strcmp(frames[i].binary->path, PROGRAM("stripped")) == 0 && ++own) {
            assert_string_equal(name_at(frames[i].binary, frames[i].address), "");
            assert_int_equal(frames[i].binary->build_id.size, 20);
        }
    }
    assert_int_equal(own, 22); /* with main and _start */
    tracee_end(&tracee);
}

TEST(a_program_with_no_section_table_is_unwound)
{
    assert_ok(kymo_file_read(AT_FDCWD, PROGRAM("pie"), KYMO_MIB, &scratch));
    Elf64_Ehdr *header = (Elf64_Ehdr *)scratch.data;
    header->e_shoff = header->e_shnum = header->e_shstrndx = 0;
    write_file("p", 0, scratch.data, scratch.size);

    tracee_start(&tracee, (const char *[]){ "./p", "3", NULL });
    tracee_sample(&tracee);
    const char *stack = stack_text(tracee.space, &tracee.sample);
    assert_has(stack, "raise ? ? ? ? ");
    assert_has(stack, " __libc_start_main ? COMPLETE");
    tracee_end(&tracee);
}

static const char *deep_stack(const char *program, const char *depth, bool with_chain)
{
    tracee_start(&tracee, (const char *[]){ program, depth, NULL });
    /* Out of libc, which may use the frame pointer for something else. */
    step_into(" recurse ");

    tracee.sample.stack_size = 8 * KYMO_KIB;
    tracee.sample.chain_count *= with_chain;
    const char *stack = stack_text(tracee.space, &tracee.sample);
    tracee_end(&tracee);
    return stack;
}

TEST(a_deep_stack_is_finished_from_the_call_chain)
{
    const char *stack = deep_stack(PROGRAM("pointers"), "60", true);
    assert_int_equal(occurrences(stack, " recurse"), 60);
    assert_has(stack, " recurse main ");
    assert_has(stack, " COMPLETE");
}

TEST(a_deep_stack_is_otherwise_marked_as_cut)
{
    const char *stack = deep_stack(PROGRAM("pointers"), "60", false);
    assert_in_range(occurrences(stack, " recurse"), 8, 9);
    assert_has(stack, " recurse CUT");
#ifdef __x86_64__
    stack = deep_stack(PROGRAM("pie"), "60", true);
    assert_in_range(occurrences(stack, " recurse"), 8, 9);
    assert_has(stack, " recurse CUT");
#endif
    stack = deep_stack(PROGRAM("pointers"), "140", true);
    assert_has(stack, " recurse CUT");
}

TEST(the_room_for_frames_is_respected)
{
    tracee_start(&tracee, (const char *[]){ PROGRAM("pie"), "20", NULL });
    tracee_sample(&tracee);
    for (size_t capacity = 0; capacity < 20; capacity++) {
        KYMO_AUTO_FREE struct kymo_frame *frames = malloc(capacity * sizeof(*frames) + 1);
        enum kymo_stack_end end;
        assert_int_equal(kymo_unwind(tracee.space, &tracee.sample, frames, capacity, &end),
                         capacity);
        assert_int_equal(end, KYMO_STACK_CUT);
    }
    tracee_end(&tracee);
}

#ifdef __x86_64__
/* A blocked thread shows its sp and pc, and to BPF its frame pointer too. */
TEST(sp_and_pc_are_enough)
{
    static const char *const programs[] = { PROGRAM("pie"), PROGRAM("pointers"), PROGRAM("static"),
                                            PROGRAM("shared"), PROGRAM("no-cfi") };
    for (size_t i = 0; i < KYMO_COUNT(programs); i++) {
        tracee_start(&tracee, (const char *[]){ programs[i], NULL });
        size_t compared = 0;
        do {
            tracee_sample(&tracee);
            KYMO_AUTO_FREE char *whole = strdup(stack_text(tracee.space, &tracee.sample));
            if (tracee.signal == SIGTRAP && strncmp(whole, " leaf ", strlen(" leaf ")) != 0)
                continue;
            struct kymo_registers *registers = &tracee.sample.registers;
            memset(registers->general, 0, sizeof(registers->general));
            assert_string_equal(stack_text(tracee.space, &tracee.sample), whole);
            registers->fp = 0;
            assert_string_equal(stack_text(tracee.space, &tracee.sample), whole);
            compared++;
        } while (tracee_step(&tracee));
        assert_true(compared > 2);
        tracee_end(&tracee);
    }
}
#endif

TEST(any_registers_and_bytes_end_the_walk)
{
    tracee_start(&tracee, (const char *[]){ PROGRAM("pointers"), "5", NULL });
    size_t mapping_count;
    const struct kymo_mapping *mappings = kymo_space_mappings(tracee.space, &mapping_count);
    uint64_t seed = 1;

    for (int round = 0; round < 3000; round++) {
        uint64_t words[66], sp = 0x7ffc00000000;
        for (size_t i = 0; i < KYMO_COUNT(words); i++) {
            const struct kymo_mapping *in = &mappings[random_below(&seed, mapping_count)];
            words[i] = random_below(&seed, 3) ? in->start + random_below(&seed, in->end - in->start)
                                              : sp + random_below(&seed, 80) * 8;
        }
        size_t size = random_below(&seed, 512);
        KYMO_AUTO_FREE void *exact = malloc(size + 1);
        struct kymo_stack_sample sample = {
            KYMO_MACHINE_NATIVE,
            { .pc = words[64], .sp = sp, .fp = round % 4 ? words[65] : 0 },
            memcpy(exact, words, size),
            size,
            words,
            random_below(&seed, 64),
        };
        struct kymo_frame frames[256];
        enum kymo_stack_end end;
        assert_in_range(kymo_unwind(tracee.space, &sample, frames, 256, &end), 1, 130);
    }
    tracee_end(&tracee);
}

TEST(rules_are_compiled_once_and_survive_eviction)
{
    tracee_start(&tracee, (const char *[]){ PROGRAM("shared"), "3", NULL });
    tracee_sample(&tracee);
    KYMO_AUTO_FREE char *expected = strdup(stack_text(tracee.space, &tracee.sample));
    size_t bytes = kymo_image_cache_usage(cache).bytes;
    for (int i = 0; i < 1000; i++)
        stack_text(tracee.space, &tracee.sample);
    assert_int_equal(kymo_image_cache_usage(cache).bytes, bytes);

    kymo_space_destroy(tracee.space);
    remake_cache((struct kymo_image_options){ .memory_limit = 1 });
    tracee.space = kymo_space_create(cache, tracee.pid, getuid());
    assert_ok(kymo_space_load(tracee.space));
    assert_string_equal(stack_text(tracee.space, &tracee.sample), expected);
    assert_int_equal(kymo_image_cache_usage(cache).tables, 1);
    tracee_end(&tracee);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        CACHE_TEST(position_independent),
        CACHE_TEST(fixed_address),
        CACHE_TEST(statically_linked),
        CACHE_TEST(shared_library),
        CACHE_TEST(linked_by_gold),
        CACHE_TEST(linked_by_lld),
        CACHE_TEST(with_frame_pointers),
        CACHE_TEST(with_debug_frame_alone),
        CACHE_TEST(frame_pointers_serve_where_there_is_no_cfi),
        CACHE_TEST(a_stripped_program_keeps_its_frames_and_build_id),
        CACHE_TEST(a_program_with_no_section_table_is_unwound),
        CACHE_TEST(a_deep_stack_is_finished_from_the_call_chain),
        CACHE_TEST(a_deep_stack_is_otherwise_marked_as_cut),
        CACHE_TEST(the_room_for_frames_is_respected),
#ifdef __x86_64__
        CACHE_TEST(sp_and_pc_are_enough),
        CACHE_TEST(musl_has_no_cfi_and_is_unwound),
        CACHE_TEST(a_thread_inside_sigreturn_is_unwound),
        CACHE_TEST(a_leaf_with_neither_cfi_nor_frame_pointer_is_left_by_its_return_address),
#endif
        CACHE_TEST(any_registers_and_bytes_end_the_walk),
        CACHE_TEST(rules_are_compiled_once_and_survive_eviction),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
