#include "import/pt/stack.h"

#define INSTRUCTION_SIZE_MAX 15
#define SYSCALL_SIZE 2
/* Only so many of the latest calls of setjmp are searched. */
#define LANDINGS_SEARCHED 1024

static const char *const mark_names[KYMO_PT_TICK] = {
    [KYMO_PT_SYSCALL] = "[kernel]",           [KYMO_PT_INTERRUPT] = "[kernel]",
    [KYMO_PT_CALL_OUT] = "[untraced]",        [KYMO_PT_RETURN_OUT] = "[untraced]",
    [KYMO_PT_OVERFLOW] = "[gap: overflow]",   [KYMO_PT_MISSING_CODE] = "[gap: missing code]",
    [KYMO_PT_LOST_DATA] = "[gap: lost data]", [KYMO_PT_BAD_TRACE] = "[gap: bad trace]",
};

void kymo_pt_stack_deinit(struct kymo_pt_stack *stack)
{
    kymo_buffer_deinit(&stack->lane.steps);
    free(stack->frames.items);
    free(stack->landings.items);
}

static struct kymo_pt_frame *top(const struct kymo_pt_stack *stack)
{
    return &stack->frames.items[stack->frames.count - 1];
}

/* Begins the slices of the outer `depth` frames. */
static inline void show(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer, size_t depth)
{
    for (; stack->shown < depth; stack->shown++) {
        const struct kymo_pt_frame *frame = &stack->frames.items[stack->shown];
        if (KYMO_UNLIKELY(frame->is_inferred))
            kymo_pt_spool_add_caller(slicer->spool, stack->stretch, frame->function);
        else
            kymo_pt_spool_begin(slicer->spool, &stack->lane, frame->begin_ns, frame->function);
    }
}

static inline bool is_long_enough(const struct kymo_pt_stack *stack,
                                  const struct kymo_pt_slicer *slicer, size_t index)
{
    return stack->time_ns - stack->frames.items[index].begin_ns >= slicer->min_duration_ns;
}

static inline void push(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                        struct kymo_pt_frame frame)
{
    frame.begin_ns = frame.is_inferred ? stack->stretch_ns : stack->time_ns;
    frame.is_setjmp |= frame.function->role == KYMO_PT_SETJMP;
    slicer->failed |= !KYMO_ARRAY_PUSH(&stack->frames, frame);
}

/* A slice is begun only when it or one inside it ends, as only then is its length known. */
static inline void pop(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer)
{
    size_t depth = stack->frames.count;
    if (stack->shown == depth || is_long_enough(stack, slicer, depth - 1)) {
        show(stack, slicer, depth);
        kymo_pt_spool_step(slicer->spool, &stack->lane, stack->time_ns, KYMO_PT_STEP_END, 0);
        stack->shown--;
    }
    stack->frames.count--;
    while (KYMO_UNLIKELY(stack->landings.count) &&
           stack->landings.items[stack->landings.count - 1].depth >= depth)
        stack->landings.count--;
}

static void pop_to(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer, size_t depth)
{
    while (stack->frames.count > depth)
        pop(stack, slicer);
}

void kymo_pt_stack_end(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer)
{
    pop_to(stack, slicer, 0);
    stack->is_paused = false;
}

/* Ends every slice, and starts a stretch in `function`. */
static void restart(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                    struct kymo_pt_function *function)
{
    kymo_pt_stack_end(stack, slicer);
    stack->stretch = kymo_pt_spool_start_stretch(slicer->spool, &stack->lane, stack->time_ns);
    stack->stretch_ns = stack->time_ns;
    stack->callers = 0;
    push(stack, slicer, (struct kymo_pt_frame){ function, .is_inferred = true });
}

/* Puts `function` in place of the innermost frame, whose caller it takes over. */
static void replace(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                    struct kymo_pt_function *function)
{
    struct kymo_pt_frame frame = *top(stack);
    pop(stack, slicer);
    frame.function = function;
    frame.is_inferred = false;
    push(stack, slicer, frame);
}

/* Control is back in the middle of `function`, which is on the stack or else was below it. */
static void unwind(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                   struct kymo_pt_function *function)
{
    const struct kymo_pt_frame *frames = stack->frames.items;
    for (size_t depth = stack->frames.count - 1; depth > 0; depth--) {
        /* An exception does not come back to a frame that has passed it on. */
        if (frames[depth - 1].function->identity == function->identity &&
            frames[depth].function->role != KYMO_PT_GOES_ON) {
            pop_to(stack, slicer, depth);
            return;
        }
    }
    if (++stack->callers == KYMO_PT_CALLERS_MAX) {
        restart(stack, slicer, function);
        return;
    }
    pop_to(stack, slicer, 0);
    push(stack, slicer, (struct kymo_pt_frame){ function, .is_inferred = true });
}

/* The depth at which setjmp last returned to `address`, or 0. */
static size_t find_landing(const struct kymo_pt_stack *stack, uint64_t address)
{
    size_t count = stack->landings.count;
    for (size_t i = count; i-- > 0 && count - i <= LANDINGS_SEARCHED;)
        if (stack->landings.items[i].address == address)
            return stack->landings.items[i].depth;
    return 0;
}

static void note_landing(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                         uint64_t address)
{
    struct kymo_pt_landing landing = { address, stack->frames.count };
    if (find_landing(stack, address) != landing.depth)
        slicer->failed |= !KYMO_ARRAY_PUSH(&stack->landings, landing);
}

static void jump(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                 const struct kymo_pt_move *move, bool is_leap)
{
    size_t depth = move->is_entry ? 0 : find_landing(stack, move->address);
    enum kymo_pt_role role = top(stack)->function->role;
    if (role == KYMO_PT_SWITCHES_STACK)
        restart(stack, slicer, move->function);
    else if (depth)
        pop_to(stack, slicer, depth);
    else if (is_leap || (!move->is_entry && (role == KYMO_PT_THROWS || role == KYMO_PT_GOES_ON)))
        unwind(stack, slicer, move->function);
    else
        replace(stack, slicer, move->function);
}

static inline bool returns_to(const struct kymo_pt_frame *frame, uint64_t address)
{
    return frame->kind == KYMO_PT_FRAME_CALLED && address - frame->site - 1 < INSTRUCTION_SIZE_MAX;
}

/* A return that is not to where the innermost frame was called from. */
static void return_elsewhere(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                             const struct kymo_pt_move *move)
{
    struct kymo_pt_frame *frame = top(stack);
    if (frame->function->role == KYMO_PT_SWITCHES_STACK) {
        restart(stack, slicer, move->function);
    } else if (frame->kind == KYMO_PT_FRAME_HANDLER) {
        frame->kind = KYMO_PT_FRAME_RESTORER;
        replace(stack, slicer, move->function);
    } else if (move->is_entry) {
        /* A retpoline calls into itself and then returns to its target. */
        if (stack->frames.count > 1 && frame[-1].function->identity == frame->function->identity)
            pop(stack, slicer);
        replace(stack, slicer, move->function);
    } else {
        size_t depth = stack->frames.count;
        while (depth && !returns_to(&stack->frames.items[depth - 1], move->address))
            depth--;
        if (depth > 1)
            pop_to(stack, slicer, depth - 1);
        else
            unwind(stack, slicer, move->function);
    }
}

static inline void return_from(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                               const struct kymo_pt_move *move)
{
    bool is_setjmp = top(stack)->is_setjmp;
    if (KYMO_LIKELY(returns_to(top(stack), move->address) && stack->frames.count > 1))
        pop(stack, slicer);
    else
        return_elsewhere(stack, slicer, move);
    if (KYMO_UNLIKELY(is_setjmp))
        note_landing(stack, slicer, move->address);
}

static void push_mark(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                      const struct kymo_pt_move *move)
{
    slicer->marks[move->kind].name = mark_names[move->kind];
    push(stack, slicer, (struct kymo_pt_frame){ .function = &slicer->marks[move->kind] });
    stack->pause = *move;
    stack->is_paused = true;
}

static bool is_in_gap(const struct kymo_pt_stack *stack)
{
    return stack->is_paused && stack->pause.kind >= KYMO_PT_OVERFLOW;
}

static void start_gap(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                      const struct kymo_pt_move *move)
{
    if (is_in_gap(stack))
        return;
    kymo_pt_stack_end(stack, slicer);
    push_mark(stack, slicer, move);
    show(stack, slicer, stack->frames.count); /* however short it is */
    slicer->gaps++;
}

static void pause_at(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                     const struct kymo_pt_move *move)
{
    if (move->kind == KYMO_PT_RETURN_OUT)
        pop(stack, slicer);
    if (stack->frames.count)
        push_mark(stack, slicer, move);
}

/* The thread comes back from the kernel: where it left, in a signal handler, or from one. */
static void resume(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                   const struct kymo_pt_move *move)
{
    pop(stack, slicer);
    stack->is_paused = false;
    uint64_t left_at = stack->pause.address;
    if (top(stack)->kind == KYMO_PT_FRAME_RESTORER && stack->pause.kind == KYMO_PT_SYSCALL &&
        stack->frames.count > 1) {
        left_at = top(stack)->site;
        pop(stack, slicer);
    }
    bool is_named = move->function->role != KYMO_PT_UNNAMED;
    bool is_filtered = stack->pause.kind > KYMO_PT_INTERRUPT;
    bool is_inside = !move->is_entry && move->function->identity == top(stack)->function->identity;
    if (move->address - left_at <= SYSCALL_SIZE || (is_inside && (is_named || is_filtered)))
        return;
    if (move->is_entry || !is_named)
        push(stack, slicer,
             (struct kymo_pt_frame){ move->function, .site = left_at,
                                     .kind = KYMO_PT_FRAME_HANDLER });
    else
        jump(stack, slicer, move, true);
}

/* Any move but an ordinary call or return. */
static void follow_rare(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                        const struct kymo_pt_move *move)
{
    bool is_running = stack->frames.count && !stack->is_paused;
    if (move->kind == KYMO_PT_TICK || (move->kind == KYMO_PT_RESUME && is_running))
        return;
    if (move->kind >= KYMO_PT_OVERFLOW)
        start_gap(stack, slicer, move);
    else if (move->kind == KYMO_PT_RESUME && stack->is_paused && !is_in_gap(stack))
        resume(stack, slicer, move);
    else if (move->function && (!is_running || move->kind == KYMO_PT_CALL))
        restart(stack, slicer, move->function);
    else if (move->function)
        jump(stack, slicer, move, move->kind == KYMO_PT_LEAP);
    else if (is_running)
        pause_at(stack, slicer, move);
}

void kymo_pt_stack_follow(struct kymo_pt_stack *stack, struct kymo_pt_slicer *slicer,
                          const struct kymo_pt_move *moves, size_t count, uint64_t offset_ns)
{
    for (size_t i = 0; i < count && !slicer->failed; i++) {
        const struct kymo_pt_move *move = &moves[i];
        stack->time_ns = KYMO_MAX(stack->time_ns, move->time_ns + offset_ns);
        bool is_running = stack->frames.count && !stack->is_paused;
        if (move->kind == KYMO_PT_CALL && is_running && stack->frames.count < KYMO_PT_DEPTH_MAX)
            push(stack, slicer, (struct kymo_pt_frame){ move->function, .site = move->address });
        else if (move->kind == KYMO_PT_RETURN && is_running)
            return_from(stack, slicer, move);
        else
            follow_rare(stack, slicer, move);
    }
    /* What is sure to be shown is shown now, to keep the trace nearly in time order. */
    while (stack->shown < stack->frames.count && is_long_enough(stack, slicer, stack->shown))
        show(stack, slicer, stack->shown + 1);
}
