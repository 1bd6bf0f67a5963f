#include "sources/bpf/waits/frames.h"

#include <fnmatch.h>

/* The frames between a tracepoint and a program's helper are fewer than this. */
#define TRACER_DEPTH ((size_t)6)

enum role {
    ROLE_PLAIN = 1,
    ROLE_TRACER,
    ROLE_INTERRUPT, /* the frames after it are of whatever was interrupted */
};

static const struct {
    const char *pattern;
    enum role role;
} roles[] = {
    { "bpf_trace_run*", ROLE_TRACER },          { "__bpf_trace_*", ROLE_TRACER },
    { "__traceiter_*", ROLE_TRACER },           { "asm_sysvec_*", ROLE_INTERRUPT },
    { "asm_common_interrupt", ROLE_INTERRUPT }, { "el?[ht]_64_irq", ROLE_INTERRUPT },
};

void kymo_wait_frames_deinit(struct kymo_wait_frames *frames)
{
    kymo_map_deinit(&frames->roles);
    kymo_buffer_deinit(&frames->name);
}

static enum role role_of(struct kymo_wait_frames *frames, struct kymo_frame frame)
{
    enum role role = (enum role)kymo_map_get_number(&frames->roles, frame.address);
    if (role)
        return role;
    role = ROLE_PLAIN;
    if (kymo_binary_symbol(frame.binary, frame.address, &frames->name, NULL))
        for (size_t i = 0; i < KYMO_COUNT(roles); i++)
            if (fnmatch(roles[i].pattern, kymo_buffer_text(&frames->name), 0) == 0)
                role = roles[i].role;
    kymo_map_put_number(&frames->roles, frame.address, role);
    return role;
}

static size_t kernel_frames(struct kymo_wait_frames *frames, const struct kymo_wait_site *site)
{
    struct kymo_binary *kernel = kymo_binary_kernel(kymo_tracker_cache(frames->tracker));
    size_t count = 0;
    for (size_t i = 0; i < site->place->depth; i++) {
        /* A return address may already be in the next function. */
        struct kymo_frame frame = { kernel, site->place->kernel[i] - 1 };
        frames->frames[count++] = frame;
        enum role role = site->is_waker ? role_of(frames, frame) : ROLE_PLAIN;
        if (role == ROLE_TRACER && i < TRACER_DEPTH)
            count = 0;
        if (role == ROLE_INTERRUPT)
            break;
    }
    return count;
}

static size_t user_frames(struct kymo_wait_frames *frames, const struct kymo_wait_site *site,
                          size_t first, enum kymo_stack_end *end)
{
    const struct kymo_bpf_place *place = site->place;
    if (!place->pc)
        return 0;
    struct kymo_stack_sample sample = {
        .machine = KYMO_MACHINE_NATIVE,
        .registers = { .pc = place->pc, .sp = place->sp, .fp = place->fp, .lr = place->lr },
        .stack = site->copy ? site->copy->copy : NULL,
        .stack_size = site->copy ? site->copy->copy_size : 0,
    };
    memcpy(sample.registers.general, place->general, sizeof(place->general));
    struct kymo_space *space = kymo_tracker_space(frames->tracker, site->pid, site->time_ns);
    /* Inside exec, the registers are still those of a program that is gone. */
    if (first && !sample.stack_size && !kymo_space_find(space, place->pc))
        return 0;
    return kymo_unwind(space, &sample, frames->frames + first, KYMO_COUNT(frames->frames) - first,
                       end);
}

const struct kymo_stack *kymo_wait_frames_name(struct kymo_wait_frames *frames,
                                               struct kymo_stack_table *table,
                                               const struct kymo_wait_site *site)
{
    enum kymo_stack_end end = KYMO_STACK_COMPLETE;
    size_t count = kernel_frames(frames, site);
    count += user_frames(frames, site, count, &end);
    return count ? kymo_stack_table_add(table, frames->frames, count, end) : NULL;
}
