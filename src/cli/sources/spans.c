#include "sources/spans/spans.h"
#include "cli/wiring.h"
#include "shm/protocol.h"

static struct kymo_spans_options chosen;

static struct kymo_error *parse_categories(const char *text, void *place)
{
    if (strlen(text) >= KYMO_CATEGORIES_SIZE)
        return kymo_error_format(KYMO_ERROR_LIMIT, "the list is over %d bytes; shorten it with *",
                                 KYMO_CATEGORIES_SIZE - 1);
    const char *star = strchr(text, '*');
    while (star && (star[1] == ',' || !star[1]))
        star = strchr(star + 1, '*');
    if (star)
        return kymo_error_format(KYMO_ERROR_INVALID, "a * can only end a pattern, as in net.*");
    return kymo_option_text(text, place);
}

static const struct kymo_option options[] = {
    { "categories", 0, "LIST", "record only these, such as db,net.*,-net.debug (default: all)",
      parse_categories, &chosen.categories },
    { "no-tsc", 0, NULL, "time spans with clock_gettime, never the CPU's counter", kymo_option_flag,
      &chosen.avoid_counter },
    { 0 },
};

static struct kymo_error *create(struct kymo_recorder *recorder, struct kymo_source **out)
{
    return kymo_spans_create(recorder, &chosen, out);
}

const struct kymo_wiring kymo_wiring_spans = {
    .name = "spans",
    .rank = 20,
    .use = KYMO_WIRING_DEFAULT,
    .summary = "spans and counters of programs that use kymo.h",
    .options = options,
    .create = create,
};
