/* Decodes one piece with libipt's block decoder. Threads: many, each with a view of its own. */
#pragma once

#include "import/pt/path.h"
#include "import/pt/pieces.h"
#include "import/pt/view.h"

/*
 * Errors in the trace become gaps. Without `is_timed`, times count instructions from the start of
 * the piece. NULL when out of memory.
 */
struct kymo_pt_path *kymo_pt_decode(const struct kymo_pt_recording *recording,
                                    const struct kymo_pt_piece *piece, bool is_timed,
                                    struct kymo_pt_view *view);
