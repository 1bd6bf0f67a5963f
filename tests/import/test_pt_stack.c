#include "import/pt/stack.h"
#include "slices.h"
#include "trace/sequence.h"

#define FUNCTION_SIZE 0x1000

/* Each is known by its first letter. The two with a plus are in one file with no symbols. */
static struct kymo_pt_function functions[] = {
    { .name = "a" },
    { .name = "b" },
    { .name = "c" },
    { .name = "d" },
    { .name = "e" },
    { .name = "handler" },
    { .name = "restorer" },
    { "setjmp", .role = KYMO_PT_SETJMP },
    { "throw", .role = KYMO_PT_THROWS },
    { "go_on", .role = KYMO_PT_GOES_ON },
    { "other_stack", .role = KYMO_PT_SWITCHES_STACK },
    { "x+1", .role = KYMO_PT_UNNAMED },
    { "y+2", .role = KYMO_PT_UNNAMED },
};

static struct kymo_pt_function *function(char letter)
{
    struct kymo_pt_function *found = functions;
    while (found->name[0] != letter)
        found++;
    found->identity = found->role == KYMO_PT_UNNAMED ? (void *)function : found;
    return found;
}

static uint64_t address_of(char letter, uint64_t offset)
{
    return (uint64_t)letter * FUNCTION_SIZE + offset;
}

struct run {
    struct kymo_pt_spool spool;
    struct kymo_pt_slicer slicer;
    struct kymo_pt_stack stack;
    uint64_t time_ns;
};

static void start(struct run *run, uint64_t min_duration_ns)
{
    *run = (struct run){ .slicer = { &run->spool, min_duration_ns } };
    assert_ok(kymo_pt_spool_init(&run->spool));
    for (size_t i = 0; i < KYMO_COUNT(functions); i++)
        functions[i].number = 0;
}

static void feed(struct run *run, enum kymo_pt_move_kind kind, uint64_t address, char target)
{
    struct kymo_pt_move move = { run->time_ns, address, target ? function(target) : NULL, kind,
                                 false };
    move.is_entry = target && move.function->role != KYMO_PT_UNNAMED &&
                    (kind == KYMO_PT_CALL || address % FUNCTION_SIZE == 0);
    kymo_pt_stack_follow(&run->stack, &run->slicer, &move, 1, 0);
}

static struct kymo_buffer finish(struct run *run, bool has_times)
{
    kymo_pt_stack_end(&run->stack, &run->slicer);
    assert_ok(kymo_pt_spool_flush(&run->spool, 0));
    struct kymo_buffer text = slices_of(&run->spool, 0, has_times);
    kymo_pt_stack_deinit(&run->stack);
    kymo_pt_spool_deinit(&run->spool);
    return text;
}

/* A word is a kind of move, an address such as "a16", and for a call its target. */
static void play(struct run *run, const char *script)
{
    static const char kinds[] = "CSIUORJLG!?";
    for (char *at = (char *)script; *at; at += *at == ' ') {
        enum kymo_pt_move_kind kind = (enum kymo_pt_move_kind)(strchr(kinds, *at++) - kinds);
        if (kind >= KYMO_PT_OVERFLOW) {
            feed(run, kind, 0, 0);
            continue;
        }
        char letter = *at;
        uint64_t address = address_of(letter, strtoull(at + 1, &at, 10));
        char target = (char)(kind == KYMO_PT_CALL ? *at++ : kind >= KYMO_PT_RETURN ? letter : 0);
        feed(run, kind, address, target);
    }
}

TEST(test_hard_cases_nest_right)
{
    /* Call, Syscall, Interrupt, call Untraced, return Out, Return, Jump, Leap, Go on; gaps. */
    static const struct {
        const char *name, *script, *slices;
    } rows[] = {
        { "tail call", "Ga1 Ca10b Jc0 Ra15", "a(b()c())" },
        { "unknown callers", "Gc9 Rb15 Cb20d Rb25 Ra15", "a(b(c()d()))" },
        { "recursion begun unseen", "Ga9 Ra15 Ra15", "a(a(a()))" },
        { "tail call before an unknown caller", "Gc9 Jd0 Ra15", "a(c()d())" },
        { "return past frames", "Ga1 Ca10b Cb10c Cc10d Ra15 Ca20e", "a(b(c(d()))e())" },
        { "longjmp to an outer setjmp of a recursive function",
          "Ga1 Ca10s Ra15 Ca30a Ca30a Ca50b La15 Ca70c", "a(setjmp()a(a(b()))c())" },
        { "longjmp in code with no symbols", "Gx1 Cx10s Rx15 Cx30b Cb10y Jx15 Cx70c",
          "x+1(setjmp()b(y+2())c())" },
        { "longjmp to an unknown caller", "Gb1 Cb10c La15 Ca20d", "a(b(c())d())" },
        { "clean-ups in a recursion", "Ga1 Ca10b Cb10b Cb20t Lb90 Cb95g Lb90 Cb95g La90 Ca95c",
          "a(b(b(throw()go_on())go_on())c())" },
        { "exception in code with no symbols", "Gx1 Cx10b Cb10t Jx90 Cx95c", "x+1(b(throw())c())" },
        { "retpoline", "Ga1 Ca10b Cb0b Rc0 Ra15", "a(b(b())c())" },
        { "another stack", "Ga1 Ca10o Rb15 Cb20o Ra15", "a(other_stack())b(other_stack())a()" },
        { "goroutine", "Ga1 Ca10b Cb10o Lc15 Rd15", "a(b(other_stack()))d(c())" },
        { "fault at a function's entry", "Ga1 Ca10b Ib0 Gb0 Ra15", "a(b([kernel]()))" },
        { "restarted system call", "Ga1 Sa10 Gh0 Rr0 Sr7 Ga10 Sa10 Ga12",
          "a([kernel]()handler()restorer([kernel]())[kernel]())" },
        { "signal on the heels of another", "Ga1 Ia10 Gh0 Rr0 Sr7 Gh0 Rr0 Sr7 Ga10 Ca20b",
          "a([kernel]()handler()restorer([kernel]())handler()restorer([kernel]())b())" },
        { "signal with no symbols", "Gx1 Ix10 Gy0 Ry50 Iy55 Gy55 Sy57 Gx10 Cx20b",
          "x+1([kernel]()y+2()y+2([kernel]()[kernel]())b())" },
        { "longjmp from a handler", "Ga1 Ca10s Ra15 Ca30b Ib5 Gh0 Ch10c La15 Ca70d",
          "a(setjmp()b([kernel]()handler(c()))d())" },
        { "start in a handler", "Gh9 Rr0 Sr7 Ga10 Ca20b", "a(handler()restorer([kernel]())b())" },
        { "address filter", "Ga0 Ua10 Ga15 Ua20 Gb0 Ob9 Ga25 Oa30 Ga0",
          "a([untraced]()[untraced]()b()[untraced]())a()" },
        { "gaps in a row", "Ga1 Ca10b ! ? Gc9 Ra15", "a(b())[gap: overflow]()a(c())" },
    };
    for (size_t i = 0; i < KYMO_COUNT(rows); i++) {
        struct run run;
        start(&run, 0);
        play(&run, rows[i].script);
        struct kymo_buffer text = finish(&run, false);
        assert_same_slices(&text, rows[i].slices, rows[i].name, i);
    }
}

TEST(test_a_gap_is_shown_however_short)
{
    struct run run;
    start(&run, 1000);
    play(&run, "Ga1 Ca10b ? Gc9");
    assert_int_equal(run.slicer.gaps, 1);
    struct kymo_buffer text = finish(&run, false);
    assert_same_slices(&text, "[gap: missing code]()", "gap", 0);
}

TEST(test_endless_calls_and_returns_stay_bounded)
{
    struct run run;
    start(&run, 1);
    play(&run, "Ga1");
    for (size_t i = 0; i < KYMO_PT_DEPTH_MAX + 9; i++)
        feed(&run, KYMO_PT_CALL, address_of('a', 10), 'a');
    assert_int_equal(run.stack.frames.count, 10);
    play(&run, "! Ga1");
    for (size_t i = 0; i < KYMO_PT_CALLERS_MAX + 9; i++)
        feed(&run, KYMO_PT_RETURN, address_of('a', 15), 'a');
    assert_int_equal(run.stack.callers, 9);
    struct kymo_buffer text = finish(&run, false);
    assert_same_slices(&text, "[gap: overflow]()", "limits", 0);
}

/* The callers that show last make the first calls too deep, whichever chunk those are in. */
TEST(test_slices_too_deep_for_perfetto_are_left_out)
{
    enum {
        CALLS = 200,
        CALLERS = 100
    };
    for (uint64_t period = 1; period < 1000; period *= 7) {
        struct run run;
        start(&run, 0);
        play(&run, "Ga1");
        for (run.time_ns = 1; run.time_ns <= 2 * CALLS + CALLERS; run.time_ns++) {
            if (run.time_ns <= CALLS)
                feed(&run, KYMO_PT_CALL, address_of('a', 10), 'a');
            else
                feed(&run, KYMO_PT_RETURN, address_of('a', 15), 'a');
            if (run.time_ns % period == 0)
                assert_ok(kymo_pt_spool_flush(&run.spool, 0));
        }
        play(&run, "! Gb1");

        KYMO_AUTO_BUFFER struct kymo_buffer wanted = { 0 };
        uint64_t last_ns = run.time_ns - 1;
        for (uint64_t depth = 0; depth < KYMO_SLICE_DEPTH_MAX; depth++)
            slices_put(&wanted, true, "a", depth - KYMO_MIN(depth, CALLERS));
        for (uint64_t depth = KYMO_SLICE_DEPTH_MAX; depth-- > 0;)
            slices_put(&wanted, true, NULL, last_ns + 1 - depth);
        kymo_buffer_printf(&wanted, "[gap: overflow]@501(501)b@501(501)");
        struct kymo_buffer text = finish(&run, true);
        assert_same_slices(&text, kymo_buffer_text(&wanted), "period", period);
    }
}

/* A program that does things at random, and knows its own stack. */
struct model {
    struct run run;
    uint64_t seed, min_duration_ns;
    int target_depth; /* of the frame that a longjmp is going to, or -1 */
    int setjmp_depth[64], setjmp_count;
};

static void step(struct model *model, enum kymo_pt_move_kind kind, uint64_t address, char target)
{
    model->run.time_ns += random_below(&model->seed, 4);
    feed(&model->run, kind, address, target);
    if (random_below(&model->seed, 50) == 0)
        assert_ok(kymo_pt_spool_flush(&model->run.spool, 0));
}

/* Wraps what `text` has from `mark` on in a slice, or drops it all if that is too short. */
static void wrap(struct model *model, struct kymo_buffer *text, size_t mark, const char *name,
                 uint64_t begin_ns)
{
    KYMO_AUTO_FREE char *inner = strdup(kymo_buffer_text(text) + mark);
    text->size = mark;
    if (model->run.time_ns - begin_ns < model->min_duration_ns)
        return;
    slices_put(text, true, name, begin_ns);
    kymo_buffer_printf(text, "%s", inner);
    slices_put(text, true, NULL, model->run.time_ns);
}

static void leaf(struct model *model, struct kymo_buffer *text, const char *name,
                 enum kymo_pt_move_kind kind, uint64_t address, char target)
{
    uint64_t begin_ns = model->run.time_ns;
    step(model, kind, address, target);
    wrap(model, text, text->size, name, begin_ns);
}

static char any_function(struct model *model)
{
    return (char)('a' + random_below(&model->seed, 5));
}

static void run_body(struct model *model, struct kymo_buffer *text, char self, int depth);

/* Runs a function that has just been entered and its tail calls, and returns to `address`. */
/* NOLINTNEXTLINE(misc-no-recursion): the model's stack is the real one. */
static void run_frame(struct model *model, struct kymo_buffer *text, char self, int depth,
                      uint64_t address)
{
    for (char next; self; self = next) {
        uint64_t begin_ns = model->run.time_ns;
        size_t mark = text->size;
        run_body(model, text, self, depth);
        next = any_function(model);
        if (model->target_depth >= 0 || next == self || random_below(&model->seed, 3))
            next = 0;
        if (next)
            step(model, KYMO_PT_JUMP, address_of(next, 0), next);
        else if (model->target_depth < 0)
            step(model, KYMO_PT_RETURN, address, (char)(address / FUNCTION_SIZE));
        wrap(model, text, mark, function(self)->name, begin_ns);
    }
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void run_signal(struct model *model, struct kymo_buffer *text, uint64_t site, int depth)
{
    step(model, KYMO_PT_INTERRUPT, site, 0);
    leaf(model, text, "[kernel]", KYMO_PT_RESUME, address_of('h', 0), 'h');
    run_frame(model, text, 'h', depth + 1, address_of('r', 0));
    if (model->target_depth >= 0)
        return;
    uint64_t begin_ns = model->run.time_ns;
    size_t mark = text->size;
    step(model, KYMO_PT_SYSCALL, address_of('r', 7), 0);
    leaf(model, text, "[kernel]", KYMO_PT_RESUME, site, (char)(site / FUNCTION_SIZE));
    wrap(model, text, mark, "restorer", begin_ns);
}

/* Each depth calls setjmp from a place of its own, so that a longjmp has one meaning. */
static uint64_t setjmp_site(char self, int depth)
{
    return address_of(self, 0x800 + 16 * (uint64_t)depth);
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void run_body(struct model *model, struct kymo_buffer *text, char self, int depth)
{
    static char owners[64];
    int setjmps = model->setjmp_count;
    for (int i = 0; i < 4 && depth < 7 && model->target_depth < 0; i++) {
        uint64_t site = address_of(self, 16 + 16 * random_below(&model->seed, 4));
        uint64_t choice = random_below(&model->seed, 20);
        char callee = any_function(model);
        if (choice < 8) {
            step(model, KYMO_PT_CALL, site, callee);
            run_frame(model, text, callee, depth + 1, site + 5);
        } else if (choice < 10) {
            step(model, KYMO_PT_SYSCALL, site, 0);
            leaf(model, text, "[kernel]", KYMO_PT_RESUME, site + 2, self);
        } else if (choice == 10) {
            run_signal(model, text, site, depth);
        } else if (choice == 11) {
            step(model, KYMO_PT_CALL, setjmp_site(self, depth), 's');
            leaf(model, text, "setjmp", KYMO_PT_RETURN, setjmp_site(self, depth) + 5, self);
            owners[model->setjmp_count] = self;
            model->setjmp_depth[model->setjmp_count++] = depth;
        } else if (choice == 12 && model->setjmp_count) {
            uint64_t which = random_below(&model->seed, (uint64_t)model->setjmp_count);
            model->target_depth = model->setjmp_depth[which];
            step(model, KYMO_PT_CALL, site, 'y');
            leaf(model, text, "y+2", KYMO_PT_LEAP,
                 setjmp_site(owners[which], model->target_depth) + 5, owners[which]);
        }
        if (model->target_depth == depth)
            model->target_depth = -1;
    }
    model->setjmp_count = setjmps;
}

TEST(test_random_programs_get_their_true_slices)
{
    size_t total = 0;
    for (uint64_t seed = 1; seed <= 300; seed++) {
        struct model model = { .seed = seed, .min_duration_ns = seed % 3 * 7, .target_depth = -1 };
        start(&model.run, model.min_duration_ns);
        KYMO_AUTO_BUFFER struct kymo_buffer truth = { 0 };
        /* The trace starts under several callers, and returns into each in turn. */
        char self = any_function(&model);
        feed(&model.run, KYMO_PT_RESUME, address_of(self, 1), self);
        for (int callers = 3; callers >= 0; callers--) {
            run_body(&model, &truth, self, 0);
            char caller = any_function(&model);
            if (callers)
                step(&model, KYMO_PT_RETURN, address_of(caller, 21), caller);
            wrap(&model, &truth, 0, function(self)->name, 0);
            self = caller;
        }
        struct kymo_buffer text = finish(&model.run, true);
        total += text.size;
        assert_same_slices(&text, kymo_buffer_text(&truth), "seed", seed);
    }
    assert_true(total > 100000);
}

TEST(test_a_longjmp_to_an_old_setjmp_is_matched_by_function)
{
    for (uint64_t later = 1023; later <= 1024; later++) {
        struct run run;
        start(&run, 1);
        play(&run, "Ga1 Ca10s Ra15 Ca30a");
        for (uint64_t site = 100; site < 100 + later; site++) {
            feed(&run, KYMO_PT_CALL, address_of('a', site), 's');
            feed(&run, KYMO_PT_RETURN, address_of('a', site + 5), 'a');
        }
        play(&run, "Ca50b La15");
        assert_int_equal(run.stack.frames.count, later == 1023 ? 1 : 2);
        struct kymo_buffer text = finish(&run, false);
        kymo_buffer_deinit(&text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_hard_cases_nest_right),
        cmocka_unit_test(test_a_gap_is_shown_however_short),
        cmocka_unit_test(test_endless_calls_and_returns_stay_bounded),
        cmocka_unit_test(test_slices_too_deep_for_perfetto_are_left_out),
        cmocka_unit_test(test_random_programs_get_their_true_slices),
        cmocka_unit_test(test_a_longjmp_to_an_old_setjmp_is_matched_by_function),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
