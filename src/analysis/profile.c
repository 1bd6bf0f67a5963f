#include "analysis/profile.h"

void kymo_weights_deinit(struct kymo_weights *profile)
{
    free(profile->entries.items);
    kymo_map_deinit(&profile->places);
    *profile = (struct kymo_weights){ 0 };
}

bool kymo_weights_add(struct kymo_weights *profile, struct kymo_trace_thread *thread,
                      kymo_stack_id stack, uint64_t ns, uint64_t period)
{
    struct kymo_weight *entry = KYMO_ARRAY_BY_KEY(&profile->entries, &profile->places,
                                                  (uint64_t)thread->index << 32 | stack);
    if (!entry)
        return false;
    uint64_t weight = KYMO_MAX(period, 1);
    *entry = (struct kymo_weight){ thread, stack, entry->count + 1, entry->ns + ns,
                                   entry->weight + weight };
    profile->weight += weight;
    profile->count++;
    profile->ns += ns;
    return true;
}

uint64_t kymo_weights_time(const struct kymo_weights *profile, const struct kymo_weight *entry)
{
    if (profile->weight == profile->count || !profile->weight)
        return entry->ns;
    return (uint64_t)((unsigned __int128)profile->ns * entry->weight / profile->weight);
}

static int by_self(const void *left, const void *right)
{
    const struct kymo_function *a = left, *b = right;
    return a->self != b->self     ? KYMO_COMPARE(b->self, a->self)
           : a->total != b->total ? KYMO_COMPARE(b->total, a->total)
                                  : KYMO_COMPARE(a->name, b->name);
}

bool kymo_weights_functions(const struct kymo_weights *profile, const struct kymo_trace *trace,
                            struct kymo_functions *out)
{
    KYMO_AUTO(kymo_map_deinit) struct kymo_map places = { 0 };
    /* The last entry that counted towards each name, so that recursion counts once. */
    KYMO_AUTO_FREE uint32_t *counted = calloc(trace->strings.starts.count + 1, sizeof(*counted));
    uint32_t serial = 0;
    if (!counted)
        return false;
    KYMO_ARRAY_FOREACH(entry, &profile->entries) {
        serial++;
        KYMO_STACK_FOREACH(at, trace, entry->stack) {
            kymo_string_id name = kymo_stack_frame(trace, at)->function;
            if (counted[name] == serial)
                continue;
            counted[name] = serial;
            struct kymo_function *function = KYMO_ARRAY_BY_KEY(out, &places, name);
            if (!function)
                return false;
            function->name = name;
            function->total += entry->weight;
            if (at != entry->stack)
                continue;
            function->self += entry->weight;
            function->self_ns += kymo_weights_time(profile, entry);
            if (!function->heaviest || entry->weight > function->heaviest->weight)
                function->heaviest = entry;
        }
    }
    KYMO_ARRAY_SORT(out, by_self);
    return true;
}

/* Adds the entry's weight to the child of `*node` that is like `frame`, and moves there. */
static bool descend(struct kymo_tree *tree, struct kymo_map *places, uint32_t *node,
                    const struct kymo_trace_frame *frame, const struct kymo_weight *entry)
{
    uint64_t key = (uint64_t)*node << 33 | (uint64_t)frame->in_kernel << 32 | frame->function;
    struct kymo_tree_node *child = KYMO_ARRAY_BY_KEY(tree, places, key);
    if (!child)
        return false;
    *child = (struct kymo_tree_node){ frame->function, *node, frame->in_kernel,
                                      child->weight + entry->weight, child->ns + entry->ns };
    *node = (uint32_t)(child - tree->items);
    return true;
}

bool kymo_weights_tree(const struct kymo_weights *profile, const struct kymo_trace *trace,
                       struct kymo_tree *out)
{
    KYMO_AUTO(kymo_map_deinit) struct kymo_map places = { 0 };
    KYMO_ARRAY(kymo_stack_id) path = { 0 };
    struct kymo_tree_node root = { .weight = profile->weight, .ns = profile->ns };
    bool ok = KYMO_ARRAY_PUSH(out, root);
    KYMO_ARRAY_FOREACH(entry, &profile->entries) {
        KYMO_STACK_FOREACH(at, trace, entry->stack)
            ok = ok && KYMO_ARRAY_PUSH(&path, at);
        uint32_t node = 0;
        struct kymo_trace_frame process = { .function = entry->thread->process->name };
        ok = ok && descend(out, &places, &node, &process, entry);
        while (ok && path.count)
            ok = descend(out, &places, &node, kymo_stack_frame(trace, path.items[--path.count]),
                         entry);
    }
    free(path.items);
    return ok;
}

/* What a kernel frame says about the way into the kernel, or NULL. */
static const char *kernel_entry(const char *function)
{
    const char *call = strncmp(function, "__", 2) == 0 ? strstr(function, "_sys_") : NULL;
    if (call)
        return call + strlen("_sys_");
    return strcmp(function, "handle_mm_fault") == 0 ? "page fault" : NULL;
}

/* Of frames inside the C library and the start routines, people know only the public names. */
static const char *public_name(const char *function)
{
    static const char *const hidden[] = {
        "_start",
        "start_thread",
        "clone",
        "clone3",
        "libc_start",
        "futex_",
        "lll_",
        "syscall",
        "internal_",
        "[libc.",
        "libc.so",
        "[cut]",
        "[unwind failed]",
        "[unknown]",
        "pthread_cond_wait_common",
        "schedule",
        "do_futex_wait",
        "new_sem_wait_slow",
    };
    const char *name = function;
    if (strncmp(name, "__GI_", strlen("__GI_")) == 0)
        name += strlen("__GI_");
    if (strncmp(name, "__", 2) == 0)
        name += strspn(name, "_");
    bool is_inner = name != function;
    for (size_t i = 0; i < KYMO_COUNT(hidden); i++)
        if (is_inner || strchr(hidden[i], '.') ? strncmp(name, hidden[i], strlen(hidden[i])) == 0
                                               : strcmp(name, hidden[i]) == 0)
            return NULL;
    return is_inner && strncmp(name, "libc_", strlen("libc_")) == 0 ? name + strlen("libc_") : name;
}

/* False if the stack has no frame worth showing. `lead` goes before the first. */
static bool describe(const struct kymo_trace *trace, kymo_stack_id stack, size_t names,
                     const char *lead, struct kymo_buffer *out)
{
    const char *previous = NULL;
    kymo_stack_id user = stack;
    for (; user && kymo_stack_frame(trace, user)->in_kernel; user = kymo_stack_callers(trace, user))
        if (!previous)
            previous =
                kernel_entry(kymo_trace_text(trace, kymo_stack_frame(trace, user)->function));
    if (previous) {
        kymo_buffer_printf(out, "%s%s", lead, previous);
        names--;
    }
    /* A kernel thread, or an interrupt, has only kernel frames to show. */
    for (kymo_stack_id at = user || previous ? user : stack; at && names;
         at = kymo_stack_callers(trace, at)) {
        const char *name =
            public_name(kymo_trace_text(trace, kymo_stack_frame(trace, at)->function));
        bool is_waking = name && kymo_stack_frame(trace, at)->in_kernel && strstr(name, "wake_");
        if (!name || is_waking || (previous && strcmp(name, previous) == 0))
            continue;
        kymo_buffer_printf(out, "%s%s", previous ? " < " : lead, name);
        previous = name;
        names--;
    }
    return previous;
}

void kymo_stack_describe(const struct kymo_trace *trace, kymo_stack_id stack, size_t names,
                         struct kymo_buffer *out)
{
    if (stack && !describe(trace, stack, names, "", out))
        kymo_buffer_printf(out, "%s",
                           kymo_trace_text(trace, kymo_stack_frame(trace, stack)->function));
}

void kymo_stack_describe_running(const struct kymo_trace *trace, kymo_stack_id stack, size_t names,
                                 struct kymo_buffer *out)
{
    if (!stack)
        return;
    const struct kymo_trace_frame *innermost = kymo_stack_frame(trace, stack);
    kymo_buffer_printf(out, "%s%s", kymo_trace_text(trace, innermost->function),
                       innermost->in_kernel && innermost->named ? " [kernel]" : "");
    while (stack && kymo_stack_frame(trace, stack)->function == innermost->function)
        stack = kymo_stack_callers(trace, stack);
    if (names > 1)
        describe(trace, stack, names - 1, " < ", out);
}

bool kymo_stack_looks_idle(const struct kymo_trace *trace, kymo_stack_id stack)
{
    static const char *const calls[] = { "epoll_",         "poll",
                                         "ppoll",          "select",
                                         "pselect",        "accept",
                                         "nanosleep",      "clock_nanosleep",
                                         "pause",          "rt_sig",
                                         "wait4",          "waitid",
                                         "io_uring_enter", "io_getevents",
                                         "pthread_cond_",  "pthread_clockjoin",
                                         "pthread_join",   "runtime.notesleep" };
    size_t user_frames = 0;
    KYMO_STACK_FOREACH(at, trace, stack) {
        const struct kymo_trace_frame *frame = kymo_stack_frame(trace, at);
        const char *name = kymo_trace_text(trace, frame->function);
        name = frame->in_kernel ? kernel_entry(name) : public_name(name);
        for (size_t i = 0; name && i < KYMO_COUNT(calls); i++)
            if (strncmp(name, calls[i], strlen(calls[i])) == 0)
                return true;
        /* Only the call that blocked counts: its callers are the program's own. */
        if (!frame->in_kernel && name && ++user_frames == 2)
            return false;
    }
    return false;
}

kymo_stack_id kymo_stack_place(const struct kymo_trace *trace, kymo_stack_id stack)
{
    KYMO_STACK_FOREACH(at, trace, stack) {
        const struct kymo_trace_frame *frame = kymo_stack_frame(trace, at);
        /* A stack whose user part was not copied ends in a mark that all such stacks share. */
        if (!frame->in_kernel)
            return strcmp(kymo_trace_text(trace, frame->function), "[cut]") == 0 ? stack : at;
    }
    return stack;
}
