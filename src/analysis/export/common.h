/* What the exporters share. */
#pragma once

#include "analysis/export/export.h"

/* kymo_walk() into the export's summary, of which it fills the recording and the triggers. */
struct kymo_error *kymo_export_walk(struct kymo_export *export, const struct kymo_visitor *visitor,
                                    void *context);

/* Reads the profile that the export asks for. An empty one is an error. */
struct kymo_error *kymo_export_read_profile(struct kymo_export *export,
                                            const struct kymo_weights **out);

/* Writes `pending` and empties it. */
struct kymo_error *kymo_export_flush(const struct kymo_export *export, struct kymo_buffer *pending);

/* The same, once enough has gathered. */
static inline struct kymo_error *kymo_export_commit(const struct kymo_export *export,
                                                    struct kymo_buffer *pending)
{
    return pending->size < 256 * KYMO_KIB ? NULL : kymo_export_flush(export, pending);
}
