#include "sources/ftrace/graph.h"

#include <stdio.h>
#include <sys/file.h>

#include "base/file.h"
#include "base/units.h"
#include "recorder/undoer.h"

/* All that is changed here or in setting up any instance, in the order that it is put back. */
static const char *const settings[] = {
    "max_graph_depth",    "buffer_size_kb",         "buffer_percent",
    "trace_clock",        "options/overwrite",      "options/markers",
    "options/stacktrace", "options/userstacktrace", "tracing_on",
};

/* Other tracers leave these set when they end. */
static const char *const lists[] = { "set_ftrace_filter", "set_graph_function" };

/* What these files hold while nobody uses the instance. */
static const char *const idle[][2] = { { "current_tracer", "nop\n" }, { "set_event", "" } };

struct kymo_graph {
    int root;
    int lock; /* against other recorders of kymo */
    char values[KYMO_COUNT(settings)][32];
    struct kymo_buffer functions[KYMO_COUNT(lists)];
    struct kymo_undoer undoer;
};

static void put_back(const void *context)
{
    const struct kymo_graph *graph = context;
    /* The tracer is busy until a killed kymo's pipes have closed. */
    for (int tries = 0; tries < 500; tries++) {
        struct kymo_error *err = kymo_file_write(graph->root, "current_tracer", "nop");
        bool is_busy = err && err->errnum == EBUSY;
        kymo_error_destroy(err);
        if (!is_busy)
            break;
        usleep(10000);
    }
    for (size_t i = 0; i < KYMO_COUNT(lists); i++)
        kymo_error_destroy(
            kymo_file_write(graph->root, lists[i], (char *)graph->functions[i].data));
    for (size_t i = 0; i < KYMO_COUNT(settings); i++)
        kymo_error_destroy(kymo_file_write(graph->root, settings[i], graph->values[i]));
}

static struct kymo_error *in_use(const char *sign)
{
    return kymo_error_format(KYMO_ERROR_OTHER,
                             "the function graph needs ftrace's main instance, which is in use "
                             "(see its %s); stop the tracer that uses it",
                             sign);
}

static struct kymo_error *claim(struct kymo_graph *graph)
{
    if (faccessat(graph->root, "set_graph_function", F_OK, 0) < 0)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED, "the kernel has no function graph; it "
                                                         "needs CONFIG_FUNCTION_GRAPH_TRACER");
    graph->lock = openat(graph->root, "README", O_RDONLY | O_CLOEXEC);
    if (flock(graph->lock, LOCK_EX | LOCK_NB) < 0)
        return in_use("current_tracer");
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(idle); i++) {
        struct kymo_error *err = kymo_file_read(graph->root, idle[i][0], 16 * KYMO_MIB, &text);
        if (err)
            return err;
        if (strcmp(kymo_buffer_text(&text), idle[i][1]) != 0)
            return in_use(idle[i][0]);
    }
    return NULL;
}

/* A line is "function" or "function [module]". Commands, which have colons, are never cleared. */
static struct kymo_error *save_list(int root, const char *file, struct kymo_buffer *out)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    struct kymo_error *err = kymo_file_read(root, file, 16 * KYMO_MIB, &text);
    for (const char *line = kymo_buffer_text(&text); *line; line += strspn(line, "\n")) {
        size_t length = strcspn(line, "\n");
        if (strcspn(line, "#:\n") == length)
            kymo_buffer_printf(out, "%.*s\n", (int)strcspn(line, " \n"), line);
        line += length;
    }
    kymo_buffer_text(out);
    return err ?: out->failed ? kymo_error_no_memory() : NULL;
}

/* A file holds "1", or "local [boot] tai", or "7 (expanded: 1408)". */
static struct kymo_error *save(struct kymo_graph *graph)
{
    KYMO_AUTO_BUFFER struct kymo_buffer text = { 0 };
    for (size_t i = 0; i < KYMO_COUNT(settings); i++) {
        struct kymo_error *err = kymo_file_read(graph->root, settings[i], KYMO_MIB, &text);
        if (err)
            return err;
        const char *value = strpbrk(kymo_buffer_text(&text), "[:") ?: kymo_buffer_text(&text);
        value += strspn(value, "[: ");
        snprintf(graph->values[i], sizeof(graph->values[i]), "%.*s", (int)strcspn(value, "])\n"),
                 value);
    }
    for (size_t i = 0; i < KYMO_COUNT(lists); i++) {
        struct kymo_error *err = save_list(graph->root, lists[i], &graph->functions[i]);
        if (err)
            return err;
    }
    graph->undoer =
        (struct kymo_undoer){ "ftrace-restorer", put_back, graph, .kept_fd = graph->root };
    return kymo_undoer_start(&graph->undoer)
               ? NULL
               : kymo_error_from_errno(errno, "cannot start the process that restores ftrace");
}

static struct kymo_error *name_functions(int root, const char *file, char *const *globs,
                                         size_t count)
{
    struct kymo_error *err = kymo_file_write(root, file, "");
    for (size_t i = 0; !err && i < count; i++) {
        /* A colon would start a command, such as one that stops every tracer. */
        if (!*globs[i] || globs[i][strcspn(globs[i], ":! \t\r\n\v\f")])
            return kymo_error_format(KYMO_ERROR_INVALID, "'%s' is no glob of functions", globs[i]);
        KYMO_AUTO_CLOSE int fd = openat(root, file, O_WRONLY | O_APPEND | O_CLOEXEC);
        if (fd < 0)
            return kymo_error_from_errno(errno, "cannot open ftrace's %s", file);
        if (dprintf(fd, "%s\n", globs[i]) < 0)
            return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                                     "the kernel cannot trace '%s'; choose from its "
                                     "available_filter_functions",
                                     globs[i]);
    }
    return err;
}

static struct kymo_error *set_up(int root, const struct kymo_graph_options *options)
{
    char depth[16];
    snprintf(depth, sizeof(depth), "%u", options->depth);
    struct kymo_error *err = kymo_file_write(root, "tracing_on", "0");
    err = err
              ?: name_functions(root, "set_ftrace_filter", options->functions,
                                options->function_count);
    err = err ?: name_functions(root, "set_graph_function", options->roots, options->root_count);
    err = err ?: kymo_file_write(root, "max_graph_depth", depth);
    return err ?: kymo_file_write(root, "current_tracer", "function_graph");
}

struct kymo_error *kymo_graph_create(int root, const struct kymo_graph_options *options,
                                     struct kymo_graph **out)
{
    struct kymo_graph *graph = calloc(1, sizeof(*graph));
    if (!graph)
        return kymo_error_no_memory();
    graph->root = root;
    graph->lock = -1;
    struct kymo_error *err = claim(graph) ?: save(graph) ?: set_up(root, options);
    if (err)
        kymo_graph_destroy(graph);
    else
        *out = graph;
    return err;
}

void kymo_graph_destroy(struct kymo_graph *graph)
{
    if (!graph)
        return;
    kymo_undoer_finish(&graph->undoer);
    kymo_close_fd(&graph->lock);
    for (size_t i = 0; i < KYMO_COUNT(lists); i++)
        kymo_buffer_deinit(&graph->functions[i]);
    free(graph);
}
