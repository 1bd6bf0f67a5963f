#include "sources/perf/advice.h"

/* A few stray stacks are not worth a note. */
#define LEAST_STACKS 5
#define LEAST_PERCENT 5

static const char *const remedies[KYMO_ADVICE_TOPICS] = {
    [KYMO_ADVICE_NODE] = "JavaScript functions have no names; run node with --perf-basic-prof "
                         "--interpreted-frames-native-stack",
    [KYMO_ADVICE_PYTHON] = "Python functions are not in the stacks; run Python 3.12 or later with "
                           "-X perf, or set PYTHONPERFSUPPORT=1",
    [KYMO_ADVICE_OTHER_JIT] = "generated code has no names; have its runtime write "
                              "/tmp/perf-PID.map (Java: jcmd PID Compiler.perfmap, and only then "
                              "record with -p; .NET: "
                              "DOTNET_PerfMapEnabled=1)",
};

static bool is_node(const struct kymo_stack *stack)
{
    for (uint32_t i = 0; i < stack->depth; i++) {
        const char *file = basename(stack->frames[i]->module->path);
        if (strncmp(file, "node", 4) == 0 || strncmp(file, "libnode", 7) == 0)
            return true;
    }
    return false;
}

void kymo_advice_observe(struct kymo_advice *advice, const struct kymo_stack *stack, bool had_copy)
{
    bool has_jit = false, has_jit_names = false, has_python = false;
    for (uint32_t i = 0; i < stack->depth; i++) {
        const char *name = stack->frames[i]->name;
        if (stack->frames[i]->module->kind == KYMO_BINARY_JIT) {
            has_jit = true;
            has_jit_names |= name != NULL;
        } else if (name && name[0] == '_' && strcmp(name, "_PyEval_EvalFrameDefault") == 0) {
            has_python = true;
        }
    }
    const char *root = stack->frames[0]->name;
    advice->stacks++;
    advice->cut += had_copy && root && strcmp(root, KYMO_STACK_CUT_NAME) == 0;
    if (!has_jit && !has_python)
        return;
    enum kymo_advice_topic topic = KYMO_ADVICE_PYTHON;
    if (!has_python)
        topic = is_node(stack) ? KYMO_ADVICE_NODE : KYMO_ADVICE_OTHER_JIT;
    advice->seen[topic]++;
    advice->unnamed[topic] += !has_jit_names;
}

static bool is_common(uint64_t part, uint64_t whole)
{
    return part >= LEAST_STACKS && part * 100 >= whole * LEAST_PERCENT;
}

void kymo_advice_give(const struct kymo_advice *advice, struct kymo_recorder *recorder,
                      bool can_copy_more)
{
    /* Even with its option, a runtime runs some code that its map does not name. */
    for (size_t i = 0; i < KYMO_ADVICE_TOPICS; i++)
        if (is_common(advice->unnamed[i], advice->stacks) &&
            advice->unnamed[i] * 2 > advice->seen[i])
            kymo_recorder_note(recorder, "%s", remedies[i]);
    if (is_common(advice->cut, advice->stacks))
        kymo_recorder_note(recorder,
                           "%u%% of stacks were cut; %sbuild with frame pointers "
                           "(-fno-omit-frame-pointer; Rust: -C force-frame-pointers=yes)",
                           (unsigned)(advice->cut * 100 / advice->stacks),
                           can_copy_more ? "raise --stack-size, or " : "");
}
