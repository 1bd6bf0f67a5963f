/* Questions that several sources ask about their recorder. Threads: the loop thread only. */
#pragma once

#include "base/proc.h"
#include "recorder/source.h"

/* Whether a source of this name has been added. */
bool kymo_recorder_has_source(const struct kymo_recorder *recorder, const char *name);

/* Appends the threads that the target has now, or as many as there is memory for. */
void kymo_target_threads(struct kymo_recorder *recorder, struct kymo_pids *out);
