#include "sources/bpf/waits/text.h"
#include "unit.h"

#define MAX_DEPTH 6

static const struct kymo_stack_module kernel = { .kind = KYMO_BINARY_KERNEL, .path = "[kernel]" };
static const struct kymo_stack_module libc = { .path = "/lib/libc.so.6" };
static const struct kymo_stack_module program = { .path = "/bin/server" };
static const struct kymo_stack_module jit = { .kind = KYMO_BINARY_JIT, .path = "[jit]" };
static const struct kymo_stack_module marker = { .kind = KYMO_BINARY_MISSING, .path = "[kymo]" };

#define FRAME(module, name)         \
    {                               \
        0, &(module), 0xabc, (name) \
    }

TEST(test_titles_and_lines)
{
    static const struct {
        const char *title, *lines;
        struct kymo_stack_frame frames[MAX_DEPTH]; /* outermost first */
    } rows[] = {
        { "read in serve",
          "pipe_read [k]\nksys_read [k]\nx64_sys_call [k]\nread\nserve\nmain",
          { FRAME(program, "main"), FRAME(program, "serve"), FRAME(libc, "read"),
            FRAME(kernel, "x64_sys_call"), FRAME(kernel, "ksys_read"),
            FRAME(kernel, "pipe_read") } },
        { "poll",
          "do_sys_other [k]\n__arm64_sys_poll [k]\npoll\n[cut]",
          { FRAME(marker, "[cut]"), FRAME(libc, "poll"), FRAME(kernel, "__arm64_sys_poll"),
            FRAME(kernel, "do_sys_other") } },
        { "io_schedule in a\nb",
          "io_schedule [k]\nexc_page_fault [k]\na b",
          { FRAME(jit, "a\nb"), FRAME(kernel, "exc_page_fault"), FRAME(kernel, "io_schedule") } },
        { "wait", "[kernel] [k]\nserver+0xabc", { FRAME(program, NULL), FRAME(kernel, NULL) } },
    };

    struct kymo_buffer text = { 0 };
    struct kymo_stack *stack = malloc(sizeof(*stack) + MAX_DEPTH * sizeof(void *));
    assert_non_null(stack);
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        const struct kymo_stack_frame *frames = rows[i].frames;
        for (stack->depth = 0; stack->depth < MAX_DEPTH && frames[stack->depth].module;
             stack->depth++)
            stack->frames[stack->depth] = &frames[stack->depth];
        assert_string_equal(kymo_wait_title(stack, &text), rows[i].title);
        assert_string_equal(kymo_wait_lines(stack, &text), rows[i].lines);
    }
    free(stack);
    kymo_buffer_deinit(&text);
}

int main(void)
{
    const struct CMUnitTest tests[] = { cmocka_unit_test(test_titles_and_lines) };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
