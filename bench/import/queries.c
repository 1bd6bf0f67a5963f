/*
 * The workload of the Intel PT benchmark: SQLite builds, queries and drops a small database.
 * The path between two marks ends where it began, so pt-encode can repeat it.
 */
#include <err.h>
#include <sqlite3.h>
#include <stddef.h>

static const char script[] =
    "create table customer(id integer primary key, name text unique, city text);"
    "create table sale(id integer primary key, customer references customer, amount real, day);"
    "create index by_customer on sale(customer, day);"
    "with recursive n(i) as (select 1 union all select i + 1 from n where i < 12)"
    " insert into customer select i, printf('name %d', i * 37 % 101), hex(i % 5) from n;"
    "insert into sale(customer, amount, day) select a.id, a.id * 1.5 + b.id,"
    " date('2020-01-01', b.id || ' days') from customer a, customer b where b.id < 4;"
    "select city, count(*), round(avg(amount), 2) from sale join customer c on c.id = customer"
    " where name like '%e%' group by city having sum(amount) > 10 order by 3 desc;"
    "select json_group_array(r) from (select rank() over (order by name) as r from customer);"
    "update sale set amount = amount * 2 where customer in (select id from customer limit 3);"
    "delete from sale where day > '2020-01-03';";

int main(void)
{
    for (;;) {
        sqlite3 *database;
        if (sqlite3_open(":memory:", &database) || sqlite3_exec(database, script, NULL, NULL, NULL))
            errx(1, "%s", sqlite3_errmsg(database));
        sqlite3_close(database);
        __asm__ volatile("int3");
    }
}
