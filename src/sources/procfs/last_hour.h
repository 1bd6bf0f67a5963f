/*
 * A flight recorder's coarse record of the last hour, in which a slow leak shows.
 *
 * At its true times it would squeeze a dump's window into a hundredth of the timeline. So a dump
 * draws it across the window, in a group of its own, with a ruler that gives each sample's age.
 */
#pragma once

#include "sources/procfs/machine_stats.h"
#include "sources/procfs/process_stats.h"

#define KYMO_HOUR_PERIOD_NS (10 * KYMO_SECOND)
#define KYMO_HOUR_SAMPLES 361

struct kymo_hour_sample {
    uint64_t time_ns;
    struct kymo_machine_summary machine;
    uint64_t resident_bytes;
    struct kymo_hour_process {
        uint64_t track_uuid, resident_bytes; /* 0 in an unused entry */
        pid_t pid;
        char name[KYMO_TASK_NAME_SIZE];
    } largest[KYMO_LARGEST_PROCESSES];
};

/* A zeroed one is empty. */
struct kymo_last_hour {
    struct kymo_hour_sample samples[KYMO_HOUR_SAMPLES]; /* a ring */
    uint64_t count;                                     /* ever added */
};

/* Keeps the sample if a period has passed since the last one. */
void kymo_last_hour_offer(struct kymo_last_hour *hour, const struct kymo_hour_sample *sample);

/* A block of what is kept and then `latest`, for the dump that ends now. NULL without memory. */
struct kymo_block *kymo_last_hour_block(const struct kymo_last_hour *hour,
                                        const struct kymo_hour_sample *latest);
