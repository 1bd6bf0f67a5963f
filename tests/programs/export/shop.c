/*
 * A server with something for every part of a report: nested spans, a hot function, a contended
 * lock and a cache that only grows.
 *
 *     export-shop [ORDERS]
 */
#include <kymo.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FRAME static __attribute__((noinline))

enum {
    ENTRY_SIZE = 48 * 1024
};

struct entry {
    struct entry *next;
    char body[ENTRY_SIZE];
};

static pthread_mutex_t stock_lock = PTHREAD_MUTEX_INITIALIZER;
static struct entry *cache;
static atomic_int orders_left;

static inline __attribute__((always_inline)) void work(unsigned rounds)
{
    for (volatile unsigned i = 0; i < rounds * 1000; i++)
        continue;
}

FRAME void scan_token(void)
{
    work(20);
}

FRAME void unescape(void)
{
    work(60);
}

FRAME void parse_order(unsigned lines)
{
    KYMO_SCOPE("parse", KYMO_INT("lines", lines));
    for (unsigned i = 0; i < lines; i++)
        scan_token();
    unescape();
}

FRAME void match_rule(void)
{
    work(70);
}

FRAME void apply_discounts(unsigned lines)
{
    for (unsigned i = 0; i < lines; i++)
        match_rule();
    work(40);
}

FRAME void compute_tax(void)
{
    work(150);
}

FRAME void price_order(unsigned lines)
{
    KYMO_SCOPE("price");
    apply_discounts(lines);
    compute_tax();
}

FRAME void cache_insert(void)
{
    struct entry *entry = malloc(sizeof(*entry));
    if (!entry)
        abort();
    memset(entry->body, 1, sizeof(entry->body));
    entry->next = cache;
    cache = entry;
}

FRAME void reload_stock(void)
{
    KYMO_SCOPE("reload stock");
    usleep(30000);
}

FRAME void reserve_stock(int order)
{
    KYMO_SCOPE("reserve");
    pthread_mutex_lock(&stock_lock);
    if (order % 200 == 0)
        reload_stock();
    cache_insert();
    pthread_mutex_unlock(&stock_lock);
}

FRAME void charge_card(void)
{
    KYMO_SCOPE("charge");
    usleep(400);
}

FRAME void handle_order(int order)
{
    KYMO_SCOPE("order", KYMO_INT("number", order));
    KYMO_COUNTER("orders left", order);
    unsigned lines = 1 + (unsigned)order * 2654435761U % 97 % (order % 16 ? 12 : 97);
    parse_order(lines);
    price_order(lines);
    reserve_stock(order);
    charge_card();
}

static void *serve(void *name)
{
    pthread_setname_np(pthread_self(), name);
    for (int order; (order = orders_left--) > 0;)
        handle_order(order);
    return NULL;
}

int main(int argc, char **argv)
{
    static char names[][16] = { "worker-1", "worker-2" };
    orders_left = argc > 1 ? (int)strtol(argv[1], NULL, 10) : 2000;
    pthread_t other;
    if (pthread_create(&other, NULL, serve, names[1]) != 0)
        return EXIT_FAILURE;
    serve(names[0]);
    return pthread_join(other, NULL);
}
