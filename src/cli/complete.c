#include "cli/complete.h"

#include "cli/help.h"
#include "recorder/trigger.h"
#include "sources/ftrace/known.h"
#include "sources/ftrace/selection.h"

/* What the shell lists for a value, by the name that --help gives it. */
static const struct {
    const char *value, *kind;
} shell_kinds[] = {
    { "FILE", "files" },  { "TRACE", "files" },  { "OTHER", "files" },
    { "DIR", "folders" }, { "PATH", "folders" }, { "PROGRAM", "programs" },
    { "PID", "pids" },    { "USER", "users" },   { "GROUP", "groups" },
};

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* `typed` is the part of `word` that the answer replaces. */
static void begin(const char *kind, const char *word, const char *typed)
{
    printf("%s %td\n", kind, typed - word);
}

static void offer(const char *typed, const char *name, const char *ending, const char *description)
{
    if (starts_with(name, typed))
        printf("%s%s\t%s\n", name, ending, description);
}

static void offer_commands(const char *word)
{
    begin("words", word, word);
    if (word[0] == '-') {
        offer(word, "--help", "", "list the commands");
        offer(word, "--version", "", "print the version");
    }
    for (const struct kymo_command *const *command = kymo_commands(); *command; command++)
        offer(word, (*command)->name, "", (*command)->summary);
}

static void offer_options(const struct kymo_command_tables *tables, const char *word)
{
    begin("words", word, word);
    for (size_t i = 0; tables->items[i]; i++) {
        for (const struct kymo_option *option = tables->items[i]; option->name; option++) {
            char name[64];
            snprintf(name, sizeof(name), "--%s", option->name);
            offer(word, name, "", option->help);
        }
    }
}

/* Only those who may read tracefs get any. */
static void offer_tracepoints(const char *word, const char *typed)
{
    begin("words", word, typed);
    struct kymo_event_names names = { 0 };
    kymo_error_destroy(kymo_event_names_load(&names));
    KYMO_ARRAY_FOREACH(name, &names)
        offer(typed, *name, "", "");
    kymo_event_names_deinit(&names);
}

static void offer_presets(const char *word, const char *typed)
{
    begin("words", word, typed);
    for (const struct kymo_known_event *known = kymo_known_events; known->preset; known++) {
        char name[64];
        snprintf(name, sizeof(name), "@%s", known->preset);
        offer(typed, name, "", "");
    }
}

static void offer_triggers(const char *word, const char *typed)
{
    if (starts_with(typed, "event=")) {
        offer_tracepoints(word, strchr(typed, '=') + 1);
        return;
    }
    begin("words", word, typed);
    struct kymo_rules rules = { 0 };
    for (enum kymo_rule_kind kind = 0; kind < KYMO_RULE_SNAP; kind++) {
        struct kymo_error *needs_value = kymo_rules_add(&rules, kymo_rule_kind_name(kind));
        offer(typed, kymo_rule_kind_name(kind), needs_value ? "=" : "", "");
        kymo_error_destroy(needs_value);
    }
    kymo_rules_deinit(&rules);
}

static void offer_choices(const struct kymo_option *option, const char *word, const char *typed)
{
    begin("words", word, typed);
    KYMO_AUTO_BUFFER struct kymo_buffer names = { 0 };
    kymo_option_list_choices(option, &names);
    for (size_t at = 0; !names.failed && at < names.size; at += strlen((char *)names.data + at) + 1)
        offer(typed, (char *)names.data + at, "", "");
}

static void complete_value(const struct kymo_option *option, const char *word, const char *typed)
{
    for (size_t i = 0; i < KYMO_COUNT(shell_kinds); i++) {
        if (strcmp(option->value, shell_kinds[i].value) == 0) {
            begin(shell_kinds[i].kind, word, typed);
            return;
        }
    }
    const char *comma = strrchr(typed, ',');
    const char *item = comma ? comma + 1 : typed;
    if (strcmp(option->value, "TRIGGER") == 0)
        offer_triggers(word, typed);
    else if (strcmp(option->value, "GROUP/EVENT") == 0)
        (item[0] == '@' ? offer_presets : offer_tracepoints)(word, item);
    else
        offer_choices(option, word, strcmp(option->value, "LIST") == 0 ? item : typed);
}

/* By its letter if `letter` is not 0. Else by a name, which getopt lets users cut short. */
static const struct kymo_option *find_option(const struct kymo_command_tables *tables, char letter,
                                             const char *name, size_t length)
{
    const struct kymo_option *found = NULL;
    for (size_t i = 0; tables->items[i]; i++)
        for (const struct kymo_option *option = tables->items[i]; option->name; option++)
            if (letter ? option->letter == letter : strncmp(option->name, name, length) == 0)
                if (!found || strlen(option->name) == length)
                    found = option;
    return found;
}

/* The option in `word` that takes a value, if any. `*value` is NULL unless `word` holds that too.
 */
static const struct kymo_option *option_with_value(const struct kymo_command_tables *tables,
                                                   const char *word, const char **value)
{
    if (starts_with(word, "--")) {
        const char *end = strchrnul(word, '=');
        const struct kymo_option *option =
            find_option(tables, 0, word + 2, (size_t)(end - word - 2));
        *value = *end ? end + 1 : NULL;
        return option && option->value ? option : NULL;
    }
    for (const char *letter = word + 1; *letter; letter++) {
        const struct kymo_option *option = find_option(tables, *letter, NULL, 0);
        *value = letter[1] ? letter + 1 : NULL;
        if (option && option->value)
            return option;
    }
    return NULL;
}

/* words[0] is the command's name. */
static void complete_command(const struct kymo_command *command, char *const *words, size_t last)
{
    const struct kymo_command_tables tables = kymo_command_tables(command);
    const char *word = words[last], *value = NULL;
    size_t at = 1;
    bool options_ended = false;
    for (; at < last && !options_ended; at++) {
        const struct kymo_option *option = NULL;
        if (strcmp(words[at], "--") == 0)
            options_ended = true;
        else if (words[at][0] == '-')
            option = option_with_value(&tables, words[at], &value);
        else if (command->runs_command)
            break;
        if (option && !value && ++at == last) {
            complete_value(option, word, word);
            return;
        }
    }

    if (!options_ended && at == last && word[0] == '-') {
        const struct kymo_option *option = option_with_value(&tables, word, &value);
        if (option && value)
            complete_value(option, word, value);
        else
            offer_options(&tables, word);
    } else if (command->runs_command) {
        printf("command %zu\n", at + 1);
    } else if (strstr(command->usage, "TRACE") || strstr(command->usage, "PERF_DATA")) {
        begin("files", word, word);
    } else {
        offer_options(&tables, word);
    }
}

void kymo_complete(char *const *words, size_t count)
{
    if (count == 1 || (count == 2 && strcmp(words[0], "help") == 0)) {
        offer_commands(words[count - 1]);
        return;
    }
    for (const struct kymo_command *const *command = kymo_commands(); count && *command; command++)
        if (strcmp(words[0], (*command)->name) == 0)
            complete_command(*command, words, count - 1);
}
