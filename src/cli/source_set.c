#include "cli/source_set.h"

#include "cli/command.h"

static uint32_t chosen; /* a bit for each wiring that --sources names */

static struct kymo_error *parse_sources(const char *text, KYMO_UNUSED void *place)
{
    const char *names[KYMO_SOURCES_MAX] = { 0 };
    uint32_t bits[KYMO_SOURCES_MAX];
    const struct kymo_wiring *const *wirings = kymo_wirings();
    for (size_t i = 0, count = 0; wirings[i]; i++) {
        if (wirings[i]->use == KYMO_WIRING_DEFAULT) {
            bits[count] = 1U << i;
            names[count++] = wirings[i]->name;
        }
    }

    KYMO_AUTO_FREE char *list = strdup(text);
    if (!list)
        return kymo_error_no_memory();
    for (char *rest = list; rest;) {
        rest += strspn(rest, " ");
        size_t index;
        struct kymo_error *err = kymo_option_choose(strsep(&rest, ","), names, &index);
        if (err)
            return err;
        chosen |= bits[index];
    }
    return NULL;
}

const struct kymo_option kymo_source_set_options[] = {
    { "sources", 0, "LIST", "record only these, separated by commas (default: all that can run)",
      parse_sources, NULL },
    { 0 },
};

bool kymo_wiring_is_wanted(const char *name)
{
    const struct kymo_wiring *const *wirings = kymo_wirings();
    for (size_t i = 0; wirings[i]; i++)
        if (strcmp(wirings[i]->name, name) == 0)
            return !chosen || chosen >> i & 1;
    return false;
}

/* Returns the error, or NULL after noting it if the source may be left out. */
static struct kymo_error *judge(struct kymo_source_set *set, const struct kymo_wiring *wiring,
                                struct kymo_error *err)
{
    if (!err)
        return NULL;
    if (chosen || wiring->use != KYMO_WIRING_DEFAULT)
        return kymo_error_wrap(err, "cannot record %s", wiring->name);
    kymo_buffer_printf(&set->left_out, "%s%s (%s)", set->left_out.size ? ", " : "", wiring->name,
                       err->message);
    kymo_error_destroy(err);
    return NULL;
}

struct kymo_error *kymo_source_set_create(struct kymo_source_set *set,
                                          struct kymo_recorder *recorder)
{
    const struct kymo_wiring *const *wirings = kymo_wirings();
    for (size_t i = 0; wirings[i]; i++) {
        if (wirings[i]->use == KYMO_WIRING_DEFAULT && !kymo_wiring_is_wanted(wirings[i]->name))
            continue;
        struct kymo_source *source = NULL;
        struct kymo_error *err = judge(set, wirings[i], wirings[i]->create(recorder, &source));
        if (err)
            return err;
        if (source) {
            kymo_recorder_add(recorder, source);
            set->wirings[set->count] = wirings[i];
            set->sources[set->count++] = source;
        }
    }
    return NULL;
}

struct kymo_error *kymo_source_set_start(struct kymo_source_set *set,
                                         struct kymo_recorder *recorder)
{
    for (size_t i = 0; i < set->count; i++) {
        struct kymo_error *err =
            judge(set, set->wirings[i], kymo_recorder_start_source(recorder, set->sources[i]));
        if (err)
            return err;
    }
    if (set->left_out.size)
        kymo_say("left out %s", kymo_buffer_text(&set->left_out));
    return NULL;
}

void kymo_source_set_deinit(struct kymo_source_set *set)
{
    kymo_buffer_deinit(&set->left_out);
}
