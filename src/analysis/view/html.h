/* A summary as one HTML page that needs no other file. Its sources are in page/. */
#pragma once

#include "analysis/summary.h"

/* Appends the page to `out`. */
struct kymo_error *kymo_html_render(const struct kymo_summary *summary, struct kymo_buffer *out);
