#include "cli/wiring.h"
#include "recorder/target.h"
#include "sources/perfetto/source.h"

extern const struct kymo_wiring kymo_wiring_spans;

/* These programs' events are spans too, so that source's option chooses among them. */
static const char *chosen_categories(void)
{
    for (const struct kymo_option *option = kymo_wiring_spans.options; option->name; option++)
        if (strcmp(option->name, "categories") == 0)
            return *(const char **)option->place;
    return NULL;
}

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    if (!kymo_wiring_is_wanted("spans") ||
        kymo_recorder_target(recorder)->kind != KYMO_TARGET_COMMAND)
        return NULL;
    return kymo_perfetto_source_create(recorder, chosen_categories(), out);
}

const struct kymo_wiring kymo_wiring_perfetto = {
    .name = "perfetto",
    .rank = 70,
    .use = KYMO_WIRING_ON_DEMAND,
    .summary = "track events of programs that use Perfetto's SDK",
    .create = create,
};
