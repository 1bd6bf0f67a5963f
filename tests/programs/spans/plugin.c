/* A plugin with a static copy of libkymo. */
#include <kymo.h>

void plugin_run(void);

void plugin_run(void)
{
    KYMO_SCOPE("plugin");
}

__attribute__((destructor)) static void unloading(void)
{
    KYMO_INSTANT("unloading");
}
