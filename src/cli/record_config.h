/* kymo record -c: records as a Perfetto TraceConfig says, with no daemon. */
#pragma once

#include "base/error.h"

/* `path` may be "-", and `output_path` NULL. The rest is as for a command's run(). */
struct kymo_error *kymo_record_config(const char *path, const char *output_path, char **operands,
                                      int *status);
