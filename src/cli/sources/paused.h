/* --paused is an option of stacks that counters follow too. */
#pragma once

#include <stdbool.h>

extern bool kymo_starts_paused;
