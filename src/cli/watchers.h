/* Finds the running flight recorders that the user may control, and sends them requests. */
#pragma once

#include "cli/control.h"
#include "cli/options.h"

/* --dir and --pid, which choose among recorders. */
extern const struct kymo_option kymo_watchers_options[];

struct kymo_watcher {
    char address[108];
    uid_t user;
    struct json_object *status;
};

struct kymo_watchers {
    struct kymo_watcher *items;
    size_t count, capacity;
};

/*
 * Finding none is an error. Root finds another user's recorder only when an option names it and
 * none of root's own.
 */
struct kymo_error *kymo_watchers_find(struct kymo_watchers *watchers);
void kymo_watchers_deinit(struct kymo_watchers *watchers);

/* Waits for the reply for as long as it takes. */
struct kymo_error *kymo_watcher_ask(const struct kymo_watcher *watcher, struct json_object *request,
                                    struct json_object **reply);
