#include "sources/ftrace/dispatch.h"

void kymo_dispatch_deinit(struct kymo_dispatch *dispatch)
{
    free(dispatch->routes.items);
}

struct kymo_error *kymo_dispatch_add(struct kymo_dispatch *dispatch,
                                     const struct kymo_format *format, kymo_record_handler *handler,
                                     void *context)
{
    while (dispatch->routes.count <= format->id) {
        if (!KYMO_ARRAY_PUSH(&dispatch->routes, (struct kymo_route){ 0 }))
            return kymo_error_no_memory();
    }
    struct kymo_route *route = &dispatch->routes.items[format->id];
    if (route->handler)
        return kymo_error_format(KYMO_ERROR_INVALID, "tracepoint %s/%s is already being recorded",
                                 format->group, format->name);
    *route = (struct kymo_route){ handler, context, format->min_size };
    return NULL;
}

void kymo_dispatch_remove(struct kymo_dispatch *dispatch, const struct kymo_format *format)
{
    dispatch->routes.items[format->id].handler = NULL;
}

void kymo_dispatch_page(const struct kymo_dispatch *dispatch, const uint8_t *bytes,
                        const struct kymo_page_label *label)
{
    const uint64_t offset_ns = (uint64_t)dispatch->offset_ns;
    struct kymo_page page = kymo_page_open(&dispatch->layout, bytes);
    struct kymo_record record = { .cpu = label->stream };
    if (label->after_gap)
        dispatch->lose(dispatch->context, record.cpu, page.time_ns + offset_ns, label->lost);

    while (kymo_page_next(&page, &record)) {
        uint16_t id = kymo_record_id(&record);
        if (KYMO_UNLIKELY(id >= dispatch->routes.count || !dispatch->routes.items[id].handler))
            continue;
        const struct kymo_route *route = &dispatch->routes.items[id];
        record.time_ns += offset_ns;
        if (KYMO_LIKELY(record.size >= route->min_size))
            route->handler(route->context, &record);
        else
            dispatch->lose(dispatch->context, record.cpu, record.time_ns, 1);
    }
    /* The page's own time cannot be trusted, so this is that of its last good record, or 0. */
    if (page.entries.failed)
        dispatch->lose(dispatch->context, record.cpu, record.time_ns, 1);
}
