/* The block that shows a trigger in a dump. */
#pragma once

#include "recorder/block.h"
#include "recorder/trigger.h"

/* A trigger's detail is cut to this many bytes. */
#define KYMO_DETAIL_MAX 1024

/* `suppressed` counts the hits since this rule's last mark. NULL when out of memory. */
struct kymo_block *kymo_mark_create(const struct kymo_trigger *trigger, uint64_t suppressed);
