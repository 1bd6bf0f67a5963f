#include "sources/bpf/waits/text.h"

#include <inttypes.h>

/* The kernel's own entry point may have jumped to its successor, and left no frame. */
static const char *const system_call_prefixes[] = {
    "__x64_sys_", "__ia32_sys_", "__arm64_sys_", "__do_sys_", "__se_sys_",
    "do_sys_",    "ksys_",       "__sys_",       NULL,
};

/* Every program waits inside these, so they tell nothing. */
static const char *const runtime_prefixes[] = {
    "libc.so", "libc-", "libpthread", "libstdc++", "libc++", "ld-", "[", NULL,
};

/* What follows the first of `prefixes` that `text` starts with, or NULL. */
static const char *after_any(const char *text, const char *const *prefixes)
{
    for (; *prefixes; prefixes++)
        if (strncmp(text, *prefixes, strlen(*prefixes)) == 0)
            return text + strlen(*prefixes);
    return NULL;
}

const char *kymo_wait_title(const struct kymo_stack *stack, struct kymo_buffer *out)
{
    const char *call = NULL, *innermost = "wait", *caller = NULL;
    for (uint32_t i = 0; i < stack->depth; i++) {
        const struct kymo_stack_frame *frame = stack->frames[i];
        if (!frame->name)
            continue;
        if (frame->module->kind == KYMO_BINARY_KERNEL) {
            call = call ?: after_any(frame->name, system_call_prefixes);
            innermost = frame->name;
        } else if (frame->module->kind == KYMO_BINARY_JIT ||
                   !after_any(basename(frame->module->path), runtime_prefixes)) {
            caller = frame->name;
        }
    }
    out->size = 0;
    kymo_buffer_printf(out, "%s%s%s", call ?: innermost, caller ? " in " : "", caller ?: "");
    return kymo_buffer_text(out);
}

const char *kymo_wait_lines(const struct kymo_stack *stack, struct kymo_buffer *out)
{
    out->size = 0;
    for (uint32_t i = stack->depth; i--;) {
        const struct kymo_stack_frame *frame = stack->frames[i];
        size_t start = out->size;
        /* A kernel address would tell a trace's readers where the running kernel is loaded. */
        if (frame->module->kind == KYMO_BINARY_KERNEL)
            kymo_buffer_printf(out, "%s [k]", frame->name ?: "[kernel]");
        else if (frame->name)
            kymo_buffer_printf(out, "%s", frame->name);
        else
            kymo_buffer_printf(out, "%s+0x%" PRIx64, basename(frame->module->path), frame->address);

        /* Names are outside text, and must not add lines. */
        for (size_t at = start; at < out->size; at++)
            if (out->data[at] == '\n')
                out->data[at] = ' ';
        kymo_buffer_append(out, "\n", i > 0);
    }
    return kymo_buffer_text(out);
}
