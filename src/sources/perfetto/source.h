/*
 * The source that offers a private producer port to the recorder's command, and records the track
 * events of the programs in it that carry Perfetto's SDK.
 */
#pragma once

#include "recorder/source.h"

/* `categories` is a list for kymo_categories_select(), or NULL for the SDK's defaults. */
struct kymo_error *kymo_perfetto_source_create(struct kymo_recorder *recorder,
                                               const char *categories, struct kymo_source **out);
