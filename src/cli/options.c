#include "cli/options.h"

#include <assert.h>
#include <getopt.h>
#include <limits.h>

#include "base/text.h"
#include "base/units.h"

#define OPTIONS_MAX 64
#define FIRST_LONG_ONLY 256 /* getopt's value for an option with no letter, less its index */

struct kymo_error *kymo_option_flag(KYMO_UNUSED const char *text, void *place)
{
    *(bool *)place = true;
    return NULL;
}

struct kymo_error *kymo_option_text(const char *text, void *place)
{
    *(const char **)place = text;
    return NULL;
}

struct kymo_error *kymo_option_texts(const char *text, void *place)
{
    struct kymo_strings *strings = place;
    return KYMO_ARRAY_PUSH(strings, text) ? NULL : kymo_error_no_memory();
}

struct kymo_error *kymo_option_size(const char *text, void *place)
{
    return kymo_size_parse(text, place);
}

struct kymo_error *kymo_option_duration(const char *text, void *place)
{
    return kymo_duration_parse(text, place);
}

struct kymo_error *kymo_option_count(const char *text, void *place)
{
    return kymo_number_parse(text, 1, INT_MAX, place);
}

static struct kymo_buffer *listed_choices;

void kymo_option_list_choices(const struct kymo_option *option, struct kymo_buffer *out)
{
    listed_choices = out;
    kymo_error_destroy(option->parse("", option->place));
    listed_choices = NULL;
}

struct kymo_error *kymo_option_choose(const char *text, const char *const *names, size_t *index)
{
    KYMO_AUTO_BUFFER struct kymo_buffer choices = { 0 };
    for (size_t i = 0; names[i]; i++) {
        if (strcmp(text, names[i]) == 0) {
            *index = i;
            return NULL;
        }
        if (listed_choices)
            kymo_buffer_append(listed_choices, names[i], strlen(names[i]) + 1);
        kymo_buffer_printf(&choices, "%s%s", i ? ", " : "", names[i]);
    }
    return kymo_error_format(KYMO_ERROR_INVALID, "'%s' is not one of %s", text,
                             kymo_buffer_text(&choices));
}

/* The tables in the form that getopt_long takes. */
struct syntax {
    const struct kymo_option *options[OPTIONS_MAX];
    struct option longs[OPTIONS_MAX + 1];
    char letters[2 * OPTIONS_MAX + 3];
    size_t count;
};

static void add_table(struct syntax *syntax, const struct kymo_option *option)
{
    for (; option->name; option++) {
        size_t index = syntax->count++;
        assert(index < OPTIONS_MAX);
        syntax->options[index] = option;
        syntax->longs[index] = (struct option){
            .name = option->name,
            .has_arg = option->value ? required_argument : no_argument,
            .val = option->letter ? option->letter : FIRST_LONG_ONLY + (int)index,
        };
        char *end = strchr(syntax->letters, '\0');
        if (option->letter) {
            end[0] = option->letter;
            end[1] = option->value ? ':' : '\0';
        }
    }
}

static const struct kymo_option *find(const struct syntax *syntax, int value)
{
    for (size_t i = 0; i < syntax->count; i++)
        if (syntax->longs[i].val == value)
            return syntax->options[i];
    return NULL;
}

/* Explains getopt's last complaint. `word` is the argument that it had just passed. */
static struct kymo_error *explain(const struct syntax *syntax, const char *command,
                                  const char *word)
{
    const struct kymo_option *option = find(syntax, optopt);
    if (option && option->value)
        return kymo_error_format(KYMO_ERROR_INVALID, "--%s needs a value: --%s %s", option->name,
                                 option->name, option->value);
    if (option)
        return kymo_error_format(KYMO_ERROR_INVALID, "--%s takes no value", option->name);
    if (optopt)
        return kymo_error_format(KYMO_ERROR_INVALID, "there is no option -%c; see kymo %s --help",
                                 optopt, command);

    KYMO_AUTO_FREE char *name = strndup(word + 2, strcspn(word + 2, "="));
    if (!name)
        return kymo_error_no_memory();
    struct kymo_nearest nearest = { .wanted = name };
    for (size_t i = 0; i < syntax->count; i++)
        kymo_nearest_offer(&nearest, syntax->options[i]->name);
    return kymo_error_format(KYMO_ERROR_INVALID, "there is no option --%s; did you mean --%s?",
                             name, nearest.best);
}

static const struct kymo_option *given[OPTIONS_MAX + 1];

const struct kymo_option *const *kymo_options_given(void)
{
    return given;
}

static void note_given(const struct kymo_option *option)
{
    size_t i = 0;
    while (i < OPTIONS_MAX - 1 && given[i] && given[i] != option)
        i++;
    given[i] = option;
}

struct kymo_error *kymo_options_parse(const struct kymo_option *const *tables, bool in_order,
                                      int argc, char **argv, int *first_operand)
{
    struct syntax syntax = { .letters = { in_order ? '+' : '\0' } };
    for (; *tables; tables++)
        add_table(&syntax, *tables);

    opterr = 0;
    optind = 0;
    for (int value; (value = getopt_long(argc, argv, syntax.letters, syntax.longs, NULL)) != -1;) {
        const struct kymo_option *option = find(&syntax, value);
        if (!option)
            return explain(&syntax, argv[0], argv[optind - 1]);
        note_given(option);
        struct kymo_error *err = option->parse(optarg, option->place);
        if (err)
            return kymo_error_wrap(err, "--%s", option->name);
    }
    *first_operand = optind;
    return NULL;
}

void kymo_options_print(const struct kymo_option *table, FILE *out)
{
    enum {
        INDENT = 28,
        WIDTH = 80
    };
    for (; table->name; table++) {
        int column =
            table->letter ? fprintf(out, "  -%c, ", table->letter) : fprintf(out, "      ");
        column += fprintf(out, "--%s %s", table->name, table->value ? table->value : "");

        bool new_line = column >= INDENT;
        for (const char *word = table->help; *word; word += strspn(word, " \n")) {
            int length = (int)strcspn(word, " \n");
            if (new_line || (column > INDENT && column + 1 + length > WIDTH)) {
                fputc('\n', out);
                column = 0;
            }
            column += fprintf(out, "%*s%.*s", KYMO_MAX(INDENT - column, 1), "", length, word);
            word += length;
            new_line = false;
        }
        fputc('\n', out);
    }
}
