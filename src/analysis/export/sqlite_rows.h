/*
 * Inserts rows into one SQLite table, many to a statement, which is several times faster than one.
 *
 * Add each row's cells in the table's order, then end it. The first failure sticks in `*status`.
 */
#pragma once

#include <sqlite3.h>

#include "base/array.h"
#include "base/buffer.h"

struct kymo_sql_cell {
    int type; /* SQLITE_INTEGER, SQLITE_FLOAT, SQLITE_TEXT or SQLITE_NULL */
    int text_size;
    union {
        int64_t number; /* for text, where it starts in `text` */
        double real;
    };
};

/* Set the first three, which are borrowed, and zero the rest. */
struct kymo_sql_rows {
    sqlite3 *database;
    const char *table;
    int *status;

    struct kymo_buffer text; /* append valid UTF-8, then call kymo_sql_add_appended() */
    KYMO_ARRAY(struct kymo_sql_cell) cells;
    size_t row_count;
    sqlite3_stmt *full_insert;
};

void kymo_sql_rows_deinit(struct kymo_sql_rows *rows);

static inline void kymo_sql_add_cell(struct kymo_sql_rows *rows, struct kymo_sql_cell cell)
{
    if (!KYMO_ARRAY_PUSH(&rows->cells, cell))
        *rows->status = SQLITE_NOMEM;
}

static inline void kymo_sql_add_number(struct kymo_sql_rows *rows, uint64_t number)
{
    kymo_sql_add_cell(rows, (struct kymo_sql_cell){ SQLITE_INTEGER, .number = (int64_t)number });
}

/* These three add NULL for zero or for empty text. */
static inline void kymo_sql_add_id(struct kymo_sql_rows *rows, uint64_t id)
{
    kymo_sql_add_cell(
        rows, (struct kymo_sql_cell){ id ? SQLITE_INTEGER : SQLITE_NULL, .number = (int64_t)id });
}
void kymo_sql_add_text(struct kymo_sql_rows *rows, const char *text);
void kymo_sql_add_appended(struct kymo_sql_rows *rows, size_t start);

void kymo_sql_end_row(struct kymo_sql_rows *rows);

/* Inserts the rows that are still waiting. */
void kymo_sql_flush(struct kymo_sql_rows *rows);
