/* The lists of subcommands and of sources, from the files that the build found. */
#include "cli/command.h"
#include "cli/wiring.h"

#define ENTRY(name) extern const struct kymo_command kymo_command_##name;
#include "commands.list"
#undef ENTRY
#define ENTRY(name) extern const struct kymo_wiring kymo_wiring_##name;
#include "sources.list"
#undef ENTRY

static int compare_commands(const void *a, const void *b)
{
    const struct kymo_command *const *first = a, *const *second = b;
    return KYMO_COMPARE((*first)->rank, (*second)->rank);
}

static int compare_wirings(const void *a, const void *b)
{
    const struct kymo_wiring *const *first = a, *const *second = b;
    return KYMO_COMPARE((*first)->rank, (*second)->rank);
}

const struct kymo_command *const *kymo_commands(void)
{
    static const struct kymo_command *commands[] = {
#define ENTRY(name) &kymo_command_##name,
#include "commands.list"
#undef ENTRY
        NULL,
    };
    qsort(commands, KYMO_COUNT(commands) - 1, sizeof(void *), compare_commands);
    return commands;
}

const struct kymo_wiring *const *kymo_wirings(void)
{
    static const struct kymo_wiring *wirings[] = {
#define ENTRY(name) &kymo_wiring_##name,
#include "sources.list"
#undef ENTRY
        NULL,
    };
    qsort(wirings, KYMO_COUNT(wirings) - 1, sizeof(void *), compare_wirings);
    return wirings;
}
