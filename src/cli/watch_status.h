/* What a flight recorder tells `kymo status` (docs/flight-recorder.md has the fields). */
#pragma once

#include "cli/control.h"
#include "cli/session.h"
#include "recorder/flight.h"

struct json_object *kymo_watch_status(const struct kymo_session *session,
                                      const struct kymo_flight *flight, const char *dir);
