#include "trace/reader/trace.h"

/* Every wait may look up its waker, so the search has to be short whatever the trace holds. */
#define REUSE_LIMIT 1024

void kymo_trace_deinit(struct kymo_trace *trace)
{
    KYMO_ARRAY_FOREACH(process, &trace->processes)
        free(*process);
    KYMO_ARRAY_FOREACH(thread, &trace->threads)
        free(*thread);
    KYMO_ARRAY_FOREACH(block, &trace->track_blocks)
        free(*block);
    KYMO_ARRAY_FOREACH(home, &trace->homes)
        free(*home);
    free(trace->track_blocks.items);
    free(trace->homes.items);
    free(trace->processes.items);
    free(trace->threads.items);
    free(trace->frames.items);
    free(trace->stacks.items);
    free(trace->measures.items);
    kymo_intern_deinit(&trace->strings);
    kymo_intern_deinit(&trace->frame_ids);
    kymo_map_deinit(&trace->stack_ids);
    kymo_map_deinit(&trace->latest_threads);
    *trace = (struct kymo_trace){ 0 };
}

struct kymo_trace_thread *kymo_trace_find_thread(const struct kymo_trace *trace, pid_t tid,
                                                 uint64_t time_ns)
{
    struct kymo_trace_thread *thread = kymo_map_get(&trace->latest_threads, (uint32_t)tid);
    for (size_t reuses = 0; thread && reuses <= REUSE_LIMIT; reuses++) {
        if (!thread->predecessor || (thread->first_ns && thread->first_ns <= time_ns))
            return thread;
        thread = thread->predecessor;
    }
    return NULL;
}

const char *kymo_trace_text(const struct kymo_trace *trace, kymo_string_id id)
{
    return id ? kymo_intern_get(&trace->strings, id, NULL) : "";
}

/* `text` may be one of the trace's own strings, which adding another can move. */
static kymo_string_id intern_cut(struct kymo_trace *trace, const char *text, size_t limit)
{
    static const char ellipsis[] = "\xe2\x80\xa6";
    size_t kept = limit - strlen(ellipsis);
    for (int i = 0; i < 3 && (text[kept] & 0xc0) == 0x80; i++)
        kept--; /* to the start of a UTF-8 sequence */
    KYMO_AUTO_BUFFER struct kymo_buffer cut = { 0 };
    kymo_buffer_append(&cut, text, kept);
    kymo_buffer_append(&cut, ellipsis, strlen(ellipsis));
    return cut.failed ? 0 : kymo_intern_add(&trace->strings, cut.data, cut.size, NULL);
}

static kymo_string_id intern(struct kymo_trace *trace, const char *text, size_t size, size_t limit)
{
    size = size ? strnlen(text, KYMO_MIN(size, limit + 1)) : 0;
    if (!size)
        return 0;
    kymo_string_id id = size > limit ? intern_cut(trace, text, limit)
                                     : kymo_intern_add(&trace->strings, text, size, NULL);
    trace->out_of_memory |= !id;
    return id;
}

kymo_string_id kymo_trace_intern(struct kymo_trace *trace, const void *bytes, size_t size)
{
    return intern(trace, bytes, size, KYMO_TRACE_NAME_LIMIT);
}

kymo_string_id kymo_trace_intern_value(struct kymo_trace *trace, const void *bytes, size_t size)
{
    return intern(trace, bytes, size, KYMO_TRACE_VALUE_LIMIT);
}

kymo_string_id kymo_trace_intern_text(struct kymo_trace *trace, const char *text)
{
    return kymo_trace_intern(trace, text, strlen(text));
}

uint32_t kymo_trace_add_frame(struct kymo_trace *trace, const struct kymo_trace_frame *frame)
{
    _Static_assert(sizeof(*frame) == 24, "frames are compared as bytes, so they have no padding");
    bool added;
    uint32_t id = KYMO_ARRAY_RESERVE(&trace->frames, 1)
                      ? kymo_intern_add(&trace->frame_ids, frame, sizeof(*frame), &added)
                      : 0;
    if (!id) {
        trace->out_of_memory = true;
        return 0;
    }
    if (added)
        trace->frames.items[trace->frames.count++] = *frame;
    return id - 1;
}

kymo_stack_id kymo_trace_add_stack(struct kymo_trace *trace, kymo_stack_id callers, uint32_t frame)
{
    uint64_t key = (uint64_t)callers << 32 | frame;
    kymo_stack_id id = (kymo_stack_id)kymo_map_get_number(&trace->stack_ids, key);
    if (id)
        return id;
    id = (kymo_stack_id)KYMO_MAX(trace->stacks.count, 1);
    if (trace->out_of_memory || !KYMO_ARRAY_RESERVE(&trace->stacks, 2) ||
        !kymo_map_put_number(&trace->stack_ids, key, id)) {
        trace->out_of_memory = true;
        return 0;
    }
    trace->stacks.items[0] = (struct kymo_trace_stack){ 0 };
    trace->stacks.items[id] = (struct kymo_trace_stack){ callers, frame };
    trace->stacks.count = id + 1;
    return id;
}

kymo_stack_id kymo_trace_parse_stack(struct kymo_trace *trace, kymo_string_id text)
{
    static const char kernel_mark[] = " [k]";
    /* Adding the frames' names may move the text. */
    KYMO_AUTO_FREE char *lines = strdup(kymo_trace_text(trace, text));
    trace->out_of_memory |= !lines;

    kymo_stack_id stack = 0;
    size_t end = 0;
    for (size_t depth = 0; lines && lines[end] && depth < KYMO_TRACE_STACK_LIMIT; depth++)
        end += 1 + strcspn(lines + end + 1, "\n");
    while (end) {
        const char *newline = memrchr(lines, '\n', end);
        const char *line = newline ? newline + 1 : lines;
        size_t size = (size_t)(lines + end - line), mark = sizeof(kernel_mark) - 1;
        bool in_kernel = size > mark && memcmp(line + size - mark, kernel_mark, mark) == 0;
        struct kymo_trace_frame frame = {
            .function = kymo_trace_intern(trace, line, in_kernel ? size - mark : size),
            .named = true,
            .in_kernel = in_kernel,
        };
        if (size)
            stack = kymo_trace_add_stack(trace, stack, kymo_trace_add_frame(trace, &frame));
        end = newline ? (size_t)(newline - lines) : 0;
    }
    return stack;
}
