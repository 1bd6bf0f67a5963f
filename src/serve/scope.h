/* Which processes linux.perf keeps samples of. */
#pragma once

#include "recorder/catalog.h"
#include "serve/config.h"

/* `config` is a Kymo__Tc__Perf. Threads: the catalog's loop thread. */
bool kymo_scope_includes(const void *config, const struct kymo_process *process);
