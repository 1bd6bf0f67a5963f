/* Writes kymo(1) and a page for each subcommand into a folder, from what --help shows. */
#include <ctype.h>
#include <err.h>
#include <unistd.h>

#include "cli/help.h"

static FILE *page;

/* Text in which nothing is a request to roff, and from which options can be copied. */
static void put_text(const char *text, size_t size)
{
    fputs("\\&", page);
    for (size_t i = 0; i < size; i++) {
        switch (text[i]) {
        case '-':
            fputs("\\-", page);
            break;
        case '\\':
            fputs("\\e", page);
            break;
        case '\'':
            fputs("\\(aq", page);
            break;
        case '~':
            fputs("\\(ti", page);
            break;
        default:
            fputc(text[i], page);
        }
    }
}

static void put(const char *before, const char *text, const char *after)
{
    fputs(before, page);
    put_text(text, strlen(text));
    fputs(after, page);
}

/* In an indented line, two spaces part a term from its meaning. */
static void put_description(const char *text)
{
    bool breaks = false;
    for (const char *end; *text; text = end + (*end != '\0')) {
        end = strchrnul(text, '\n');
        const char *start = text + strspn(text, " ");
        const char *gap = start > text ? memmem(start, (size_t)(end - start), "  ", 2) : NULL;
        if (gap) {
            fputs(".TP\n.B ", page);
            put_text(start, (size_t)(gap - start));
            fputc('\n', page);
            start = gap + strspn(gap, " ");
        } else if (breaks) {
            fputs(".PP\n", page);
        }
        breaks = start == end;
        if (!breaks) {
            put_text(start, (size_t)(end - start));
            fputc('\n', page);
        }
    }
}

static void put_examples(const char *text)
{
    fputs(".SH EXAMPLES\n.EX\n", page);
    for (const char *end; *text; text = end + (*end != '\0')) {
        text += strspn(text, " ");
        end = strchrnul(text, '\n');
        put_text(text, (size_t)(end - text));
        fputc('\n', page);
    }
    fputs(".EE\n", page);
}

static void put_options(const struct kymo_option *option)
{
    for (; option->name; option++) {
        fputs(".TP\n", page);
        if (option->letter)
            fprintf(page, "\\fB\\-%c\\fR, ", option->letter);
        put("\\fB\\-\\-", option->name, "\\fR");
        if (option->value)
            put(" \\fI", option->value, "\\fR");
        put("\n", option->help, "\n");
    }
}

static void open_page(const char *name, const char *summary)
{
    char path[64];
    snprintf(path, sizeof(path), "%s.1", name);
    page = fopen(path, "we");
    if (!page)
        err(1, "cannot create %s", path);
    fputs(".TH ", page);
    for (const char *letter = name; *letter; letter++)
        fputc(toupper(*letter), page);
    fputs(" 1 " KYMO_MANUAL_DATE " \"kymo " KYMO_VERSION "\" \"kymo manual\"\n.nh\n.ad l\n", page);
    fprintf(page, ".SH NAME\n%s \\- ", name);
    put("", summary, "\n");
}

static void close_page(void)
{
    if (ferror(page) || fclose(page) != 0)
        err(1, "cannot write a page");
}

static void write_command(const struct kymo_command *command)
{
    char name[32];
    snprintf(name, sizeof(name), "kymo-%s", command->name);
    open_page(name, command->summary);
    fprintf(page, ".SH SYNOPSIS\n.B kymo %s\n", command->name);
    put("", command->usage, "\n.SH DESCRIPTION\n");
    put_description(command->description ? command->description : command->summary);
    if (command->uses_sources) {
        fputs(".SH SOURCES\n", page);
        for (const struct kymo_wiring *const *wiring = kymo_wirings(); *wiring; wiring++) {
            if ((*wiring)->use == KYMO_WIRING_DEFAULT) {
                put(".TP\n.B ", (*wiring)->name, "\n");
                put("", (*wiring)->summary, "\n");
            }
        }
    }
    fputs(".SH OPTIONS\n", page);
    const struct kymo_command_tables tables = kymo_command_tables(command);
    for (size_t i = 0; tables.items[i]; i++)
        put_options(tables.items[i]);
    if (command->examples)
        put_examples(command->examples);
    fputs(".SH SEE ALSO\n.BR kymo (1)\n", page);
    close_page();
}

static void write_overview(void)
{
    open_page("kymo", KYMO_TAGLINE);
    fputs(".SH SYNOPSIS\n.B kymo\nCOMMAND [OPTION]...\n.SH DESCRIPTION\n", page);
    put_description("kymo puts a program's spans, the kernel's scheduling and memory events, and\n"
                    "stack samples on one timeline, and writes Perfetto traces.\n\n"
                    "A SIZE is written as 64K, 100M or 1G, and a DURATION as 50ms or 30s.\n"
                    "kymo --version prints the version.\n");
    fputs(".SH COMMANDS\n", page);
    for (const struct kymo_command *const *command = kymo_commands(); *command; command++) {
        fprintf(page, ".TP\n.BR kymo\\-%s (1)\n", (*command)->name);
        put("", (*command)->summary, "\n");
    }
    fprintf(page,
            ".SH EXIT STATUS\n%d when kymo fails.\n"
            "Otherwise that of the command that kymo ran, or 0 if it ran none.\n",
            KYMO_EXIT_FAILURE);
    put_examples(kymo_overview_examples);
    fputs(".SH SEE ALSO\n.BR kymo.h (3),\nand the manual in\n.I share/doc/kymo\n"
          "under the prefix that kymo is installed in.\n",
          page);
    close_page();
}

int main(int argc, char **argv)
{
    if (argc != 2 || chdir(argv[1]) != 0)
        errx(1, "usage: kymo-manual FOLDER");
    write_overview();
    for (const struct kymo_command *const *command = kymo_commands(); *command; command++)
        write_command(*command);
    return 0;
}
