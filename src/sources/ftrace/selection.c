#include "sources/ftrace/selection.h"

#include <fnmatch.h>

#include "base/file.h"
#include "base/text.h"
#include "base/units.h"
#include "sources/ftrace/known.h"
#include "sources/ftrace/tracefs.h"

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

struct kymo_error *kymo_event_names_index(struct kymo_event_names *names)
{
    kymo_buffer_text(&names->text);
    if (names->text.failed)
        return kymo_error_no_memory();
    for (char *rest = (char *)names->text.data; rest;) {
        char *name = strsep(&rest, "\n"), *colon = strchr(name, ':');
        if (!colon)
            continue;
        *colon = '/';
        if (!KYMO_ARRAY_PUSH(names, name))
            return kymo_error_no_memory();
    }
    KYMO_ARRAY_SORT(names, compare_names);
    return NULL;
}

struct kymo_error *kymo_event_names_load(struct kymo_event_names *names)
{
    KYMO_AUTO_CLOSE int root = -1;
    struct kymo_error *err = kymo_tracefs_open(&root);
    err = err ?: kymo_file_read(root, "available_events", 64 * KYMO_MIB, &names->text);
    if (!err && !faccessat(root, "options/copy_trace_marker", F_OK, 0))
        kymo_buffer_printf(&names->text, "ftrace:print\n");
    return err ?: kymo_event_names_index(names);
}

void kymo_event_names_deinit(struct kymo_event_names *names)
{
    free(names->items);
    kymo_buffer_deinit(&names->text);
}

void kymo_event_set_deinit(struct kymo_event_set *selection)
{
    KYMO_ARRAY_FOREACH(selected, selection)
        free(selected->filter);
    free(selection->items);
}

struct kymo_selected *kymo_event_set_find(const struct kymo_event_set *selection, const char *name)
{
    KYMO_ARRAY_FOREACH(selected, selection) {
        if (!strcmp(selected->name, name))
            return selected;
    }
    return NULL;
}

static bool select_one(struct kymo_event_set *selection, const char *name, const char *filter)
{
    struct kymo_selected *selected = kymo_event_set_find(selection, name);
    if (!selected) {
        if (!KYMO_ARRAY_PUSH(selection, (struct kymo_selected){ name, NULL }))
            return false;
        return !filter || (selection->items[selection->count - 1].filter = strdup(filter));
    }
    char *either = NULL;
    if (filter && selected->filter &&
        asprintf(&either, "(%s) || (%s)", selected->filter, filter) < 0)
        return false;
    free(selected->filter);
    selected->filter = either;
    return true;
}

static bool is_in(const struct kymo_known_event *known, const char *preset)
{
    return known->preset && !strcmp(known->preset, preset);
}

static bool matches(const char *pattern, const char *name)
{
    const char *slash = strchr(name, '/');
    char group[256];
    snprintf(group, sizeof(group), "%.*s", (int)(slash - name), name);
    if (*pattern == '@') {
        const struct kymo_known_event *known = kymo_known_event_find(group, slash + 1);
        return known && is_in(known, pattern + 1);
    }
    if (strchr(pattern, '/'))
        return !fnmatch(pattern, name, 0);
    return !fnmatch(pattern, group, 0) || !fnmatch(pattern, slash + 1, 0);
}

static struct kymo_error *no_preset(const char *preset)
{
    struct kymo_nearest nearest = { .wanted = preset };
    for (const struct kymo_known_event *known = kymo_known_events; known->preset; known++)
        kymo_nearest_offer(&nearest, known->preset);
    if (!nearest.distance)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED, "this kernel has no event of @%s", preset);
    return kymo_error_format(KYMO_ERROR_NOT_FOUND,
                             "there is no preset @%s; did you mean @%s? See kymo doctor --events",
                             preset, nearest.best);
}

/* The shortest name that ends as `pattern` does, in its group if it has one; or NULL. */
static const char *find_unabridged(const struct kymo_event_names *names, const char *pattern)
{
    const char *slash = strchr(pattern, '/'), *best = NULL;
    char glob[256];
    if (slash)
        snprintf(glob, sizeof(glob), "%.*s/*_%s", (int)(slash - pattern), pattern, slash + 1);
    else
        snprintf(glob, sizeof(glob), "*_%s", pattern);
    KYMO_ARRAY_FOREACH(name, names) {
        if (!fnmatch(glob, *name, 0) && (!best || strlen(*name) < strlen(best)))
            best = *name;
    }
    return best;
}

static struct kymo_error *no_match(const struct kymo_event_names *names, const char *pattern)
{
    if (!strcmp(pattern, "@marker") || !strcmp(pattern, KYMO_MARKER_EVENT))
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                                 "%s needs a kernel with ftrace's copy_trace_marker option",
                                 pattern);
    if (*pattern == '@')
        return no_preset(pattern + 1);

    /* The name alone counts too, since the group is the easier part to get wrong. */
    const char *slash = strchr(pattern, '/');
    struct kymo_nearest whole = { .wanted = pattern };
    struct kymo_nearest part = { .wanted = slash ? slash + 1 : pattern };
    const char *part_of = NULL;
    KYMO_ARRAY_FOREACH(name, names) {
        const char *before = part.best;
        kymo_nearest_offer(&whole, *name);
        kymo_nearest_offer(&part, strchr(*name, '/') + 1);
        part_of = part.best != before ? *name : part_of;
    }
    if (!whole.best)
        return kymo_error_format(KYMO_ERROR_UNSUPPORTED, "this kernel has no tracepoints");
    const char *nearest = whole.distance <= part.distance + 2 && slash ? whole.best : part_of;
    return kymo_error_format(
        KYMO_ERROR_NOT_FOUND,
        "no tracepoint matches '%s'; did you mean %s? See kymo doctor --events", pattern,
        (part.distance ? find_unabridged(names, pattern) : NULL) ?: nearest);
}

struct kymo_error *kymo_event_set_add(struct kymo_event_set *selection,
                                      const struct kymo_event_names *names, const char *patterns,
                                      const char *filter)
{
    KYMO_AUTO_FREE char *list = strdup(patterns);
    if (!list)
        return kymo_error_no_memory();
    for (char *rest = list; rest;) {
        char *pattern = strsep(&rest, ","), *colon = strchr(pattern, ':');
        if (colon)
            *colon = '/';
        bool found = false;
        KYMO_ARRAY_FOREACH(name, names) {
            if (!matches(pattern, *name))
                continue;
            if (!select_one(selection, *name, filter))
                return kymo_error_no_memory();
            found = true;
        }
        if (!found)
            return no_match(names, pattern);
    }
    return NULL;
}

static void print_presets(const struct kymo_event_names *names, FILE *out)
{
    const char *last = "";
    for (const struct kymo_known_event *known = kymo_known_events; known->preset; known++) {
        if (!names->count ||
            !bsearch(&known->name, names->items, names->count, sizeof(char *), compare_names))
            continue;
        if (!is_in(known, last))
            fprintf(out, "@%s\n", known->preset);
        fprintf(out, "  %s\n", known->name);
        last = known->preset;
    }
    fputc('\n', out);
}

static struct kymo_error *print_fields(const struct kymo_event_set *selection, FILE *out)
{
    KYMO_AUTO_CLOSE int root = -1;
    struct kymo_error *err = kymo_tracefs_open(&root);
    KYMO_ARRAY_FOREACH(selected, selection) {
        struct kymo_format *format = NULL;
        if (err || (err = kymo_tracefs_format(root, selected->name, &format)))
            break;
        fprintf(out, "%s ", selected->name);
        for (size_t i = 0; i < format->field_count; i++)
            fprintf(out, " %s", format->fields[i].name);
        fputc('\n', out);
        kymo_format_destroy(format);
    }
    return err;
}

struct kymo_error *kymo_events_print(const char *patterns, FILE *out)
{
    KYMO_AUTO(kymo_event_names_deinit) struct kymo_event_names names = { 0 };
    KYMO_AUTO(kymo_event_set_deinit) struct kymo_event_set selection = { 0 };
    struct kymo_error *err = kymo_event_names_load(&names);
    if (err)
        return err;
    if (patterns)
        return kymo_event_set_add(&selection, &names, patterns, NULL)
                   ?: print_fields(&selection, out);
    print_presets(&names, out);
    KYMO_ARRAY_FOREACH(name, &names)
        fprintf(out, "%s\n", *name);
    return NULL;
}
