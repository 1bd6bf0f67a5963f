/* What the commands that read a trace share: the options that narrow it, --symbols, progress. */
#pragma once

#include "analysis/walk.h"
#include "cli/options.h"

extern const struct kymo_option kymo_query_options[];

/* It starts zeroed, must not move, and must be deinitialised whatever init returned. */
struct kymo_cli_query {
    struct kymo_query query;

    /* The rest is private. */
    struct kymo_image_cache *images;
    struct kymo_intern build_ids;
    KYMO_ARRAY(struct kymo_binary *) binaries; /* by build id; NULL for one that was not found */
    uint64_t next_progress_ns, steps;
    bool shows_progress;
};

/* Makes the query that the options ask for. `path` is borrowed. */
struct kymo_error *kymo_cli_query_init(struct kymo_cli_query *query, const char *path);
void kymo_cli_query_deinit(struct kymo_cli_query *query);
