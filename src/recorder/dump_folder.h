/*
 * The folder that a flight recorder saves dumps in. A dump appears under its name only when it
 * is whole and synced, and the oldest make way once the folder passes its limit or fills its disk.
 *
 * Threads: the destination is used by one stream at a time, on a thread of its own. Set the name
 * before that stream ends.
 */
#pragma once

#include <limits.h>

#include "base/user.h"
#include "recorder/stream.h"

struct kymo_dump_folder {
    struct kymo_destination destination;
    char path[PATH_MAX]; /* absolute */
    char name[NAME_MAX]; /* of the dump being written */
    uint64_t bytes;      /* of the last that was saved */

    /* Private. */
    const struct kymo_user *owner;
    uint64_t limit_bytes;
    int dir;
    int fd;
};

/* Creates the folder if need be, and locks it. Deinit even after a failure. */
struct kymo_error *kymo_dump_folder_init(struct kymo_dump_folder *folder, const char *path,
                                         uint64_t limit_bytes, const struct kymo_user *owner);
void kymo_dump_folder_deinit(struct kymo_dump_folder *folder);

/* The dump that was just saved is not removed while the descriptor is open. -1 on failure. */
int kymo_dump_folder_hold(const struct kymo_dump_folder *folder);

/* `triggers` is their names joined by '+'; `user` is whose share of the folder it uses. */
void kymo_dump_folder_name(struct kymo_dump_folder *folder, uint64_t time_ns, const char *triggers,
                           uid_t user);
