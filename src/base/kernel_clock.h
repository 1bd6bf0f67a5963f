/* For the kernel interfaces that can only stamp their records with CLOCK_MONOTONIC. */
#pragma once

#include <stdint.h>

/* What turns such a time into kymo's. It changes when the machine is suspended. */
uint64_t kymo_kernel_clock_offset_ns(void);
