/*
 * The socket through which `snap` and `status` reach a running `watch`.
 *
 * It has an abstract name, so a killed recorder leaves nothing behind. A client sends one JSON
 * object and gets one back, with "error" set on failure. Each side checks the other's user.
 */
#pragma once

#include "base/error.h"
#include "base/json.h"

struct event_base;
struct kymo_control;

/*
 * Returns the reply, or NULL after setting `*ticket` to have the client wait for
 * kymo_control_answer() with that number.
 */
typedef struct json_object *kymo_control_handler(void *context, struct json_object *request,
                                                 uint64_t *ticket);

/* Serves root, the user that kymo runs as, and `owner`. Clients choose by `dir` and `target`. */
struct kymo_error *kymo_control_create(struct event_base *loop, uid_t owner, const char *dir,
                                       pid_t target, kymo_control_handler *handler, void *context,
                                       struct kymo_control **out);
void kymo_control_destroy(struct kymo_control *control);

/* Sends the reply, which it releases, to every client that waits with this ticket. */
void kymo_control_answer(struct kymo_control *control, uint64_t ticket, struct json_object *reply);
