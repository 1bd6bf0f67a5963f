/* What the BPF programs must know of the running kernel, beyond the places of fields. */
#pragma once

#include <stdbool.h>

#include "base/error.h"
#include "sources/bpf/layout.h"

/*
 * Reads the kernel's BTF and fills in the settings that follow from it. Fails if the kernel cannot
 * run the programs of `sched`; `*can_wait` tells whether it can run those of `waits`.
 */
struct kymo_error *kymo_traits_read(struct kymo_bpf_settings *settings, bool *can_wait);
