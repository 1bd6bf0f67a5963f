#include "analysis/export/sqlite_rows.h"

#include "base/text.h"
#include "base/units.h"

#define BATCH_ROWS 48
#define BATCH_TEXT (16 * KYMO_MIB)

void kymo_sql_rows_deinit(struct kymo_sql_rows *rows)
{
    sqlite3_finalize(rows->full_insert);
    kymo_buffer_deinit(&rows->text);
    free(rows->cells.items);
}

void kymo_sql_add_appended(struct kymo_sql_rows *rows, size_t start)
{
    int size = (int)(rows->text.size - start);
    kymo_sql_add_cell(rows, (struct kymo_sql_cell){ size ? SQLITE_TEXT : SQLITE_NULL, size,
                                                    .number = (int64_t)start });
}

void kymo_sql_add_text(struct kymo_sql_rows *rows, const char *text)
{
    size_t start = rows->text.size;
    kymo_text_append_utf8(&rows->text, text, strlen(text));
    kymo_sql_add_appended(rows, start);
}

static int prepare(const struct kymo_sql_rows *rows, sqlite3_stmt **insert)
{
    /* The caller rolls back after a failure, so the statement needs no journal of its own. */
    KYMO_AUTO_BUFFER struct kymo_buffer sql = { 0 };
    kymo_buffer_printf(&sql, "INSERT OR FAIL INTO %s VALUES (?", rows->table);
    for (size_t i = 1, columns = rows->cells.count / rows->row_count; i < rows->cells.count; i++)
        kymo_buffer_printf(&sql, "%s", i % columns ? ",?" : "),(?");
    kymo_buffer_printf(&sql, ")");
    const char *text = kymo_buffer_text(&sql);
    return sql.failed ? SQLITE_NOMEM : sqlite3_prepare_v2(rows->database, text, -1, insert, NULL);
}

static int bind(const struct kymo_sql_rows *rows, sqlite3_stmt *insert, int index)
{
    const struct kymo_sql_cell *cell = &rows->cells.items[index - 1];
    switch (cell->type) {
    case SQLITE_INTEGER:
        return sqlite3_bind_int64(insert, index, cell->number);
    case SQLITE_FLOAT:
        return sqlite3_bind_double(insert, index, cell->real);
    case SQLITE_TEXT:
        return sqlite3_bind_text(insert, index, (const char *)rows->text.data + cell->number,
                                 cell->text_size, SQLITE_STATIC);
    default:
        return sqlite3_bind_null(insert, index);
    }
}

static int insert_all(struct kymo_sql_rows *rows, sqlite3_stmt **insert)
{
    int status = rows->text.failed ? SQLITE_NOMEM : *insert ? SQLITE_OK : prepare(rows, insert);
    for (int i = 1; status == SQLITE_OK && i <= (int)rows->cells.count; i++)
        status = bind(rows, *insert, i);
    if (status != SQLITE_OK)
        return status;
    sqlite3_step(*insert);
    return sqlite3_reset(*insert);
}

void kymo_sql_flush(struct kymo_sql_rows *rows)
{
    sqlite3_stmt *partial = NULL;
    if (rows->row_count && *rows->status == SQLITE_OK)
        *rows->status =
            insert_all(rows, rows->row_count == BATCH_ROWS ? &rows->full_insert : &partial);
    sqlite3_finalize(partial);
    rows->row_count = rows->cells.count = rows->text.size = 0;
}

void kymo_sql_end_row(struct kymo_sql_rows *rows)
{
    if (++rows->row_count == BATCH_ROWS || rows->text.size > BATCH_TEXT)
        kymo_sql_flush(rows);
}
