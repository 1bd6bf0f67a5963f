/* Stands in for the decoder in a build without libipt. */
#include "import/pt/convert.h"

static struct kymo_error *not_built(void)
{
    return kymo_error_format(KYMO_ERROR_UNSUPPORTED,
                             "this build cannot decode Intel PT, as %s; rebuild with libipt",
                             KYMO_PT_OBSTACLE);
}

struct kymo_error *kymo_pt_convert(KYMO_UNUSED struct kymo_pt_recording *recording,
                                   KYMO_UNUSED const struct kymo_pt_options *options,
                                   KYMO_UNUSED uint64_t start_ns,
                                   KYMO_UNUSED struct kymo_pt_summary *summary,
                                   KYMO_UNUSED struct kymo_pt_conversion **out)
{
    return not_built();
}

void kymo_pt_conversion_destroy(KYMO_UNUSED struct kymo_pt_conversion *conversion)
{
}

struct kymo_error *kymo_pt_conversion_write(KYMO_UNUSED struct kymo_pt_conversion *conversion,
                                            KYMO_UNUSED struct kymo_output *output,
                                            KYMO_UNUSED struct kymo_pt_summary *summary)
{
    return not_built();
}
