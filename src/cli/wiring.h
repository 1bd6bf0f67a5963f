/*
 * How the command line makes a source. Each sources/NAME.c defines kymo_wiring_NAME, and the
 * build lists them.
 */
#pragma once

#include "cli/options.h"
#include "recorder/source.h"

enum kymo_wiring_use {
    KYMO_WIRING_DEFAULT,   /* on unless --sources leaves it out; skipped if it cannot run */
    KYMO_WIRING_ON_DEMAND, /* not in --sources: its own options or the triggers ask for it */
};

struct kymo_wiring {
    const char *name;
    unsigned rank; /* lower ranks are added to the recorder first */
    enum kymo_wiring_use use;
    const char *summary;               /* what it records, in a few words */
    const struct kymo_option *options; /* or NULL */
    /*
     * An error here or from start gives the cause and the remedy in one short line. A source on
     * demand leaves `*out` NULL when nothing asks for it.
     */
    struct kymo_error *(*create)(struct kymo_recorder *recorder, struct kymo_source **out);
};

/* Every wiring, by rank; ends with NULL. */
const struct kymo_wiring *const *kymo_wirings(void);

/* Whether this default source will be created: --sources names it, or was not given. */
bool kymo_wiring_is_wanted(const char *name);
