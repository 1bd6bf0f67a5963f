/*
 * Serves one trace to Perfetto's UI, on the only local address that the UI's policy lets it fetch.
 *
 * A request must come from the user's own socket or root's, name that address as its Host, carry
 * the random token, and come from the UI's origin.
 *
 * Ownership: the loop and the options' texts are borrowed. Threads: the loop's. The program must
 * ignore or block SIGPIPE.
 */
#pragma once

#include <event2/event.h>
#include <stdbool.h>

#include "base/error.h"

#define KYMO_VIEW_HOST "127.0.0.1"
#define KYMO_VIEW_PORT 9001
#define KYMO_VIEW_ADDRESS KYMO_VIEW_HOST ":9001"

struct kymo_view_options {
    const char *trace;
    uint64_t size;         /* how much of it to serve */
    const char *ui_folder; /* a copy of the UI to serve too; NULL for ui.perfetto.dev */
    uid_t user;
    void (*sent)(void *context); /* the whole trace has gone out */
    void (*refused)(void *context, const char *why);
    void *context;
};

struct kymo_view_server;

struct kymo_error *kymo_view_server_create(struct event_base *loop,
                                           const struct kymo_view_options *options,
                                           struct kymo_view_server **out);
void kymo_view_server_destroy(struct kymo_view_server *server);

/* What to open in a browser. */
const char *kymo_view_server_url(const struct kymo_view_server *server);
