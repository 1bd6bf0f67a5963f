/* Folded stacks: a line for each, from the process to the innermost function, with its weight. */
#include <inttypes.h>

#include "analysis/export/common.h"
#include "base/clock.h"
#include "base/text.h"

/* The format has no quoting, so its separator is written as the control characters are. */
static void append_name(struct kymo_buffer *out, const char *name)
{
    for (name = *name ? name : "[unknown]"; *name;) {
        size_t plain = strcspn(name, ";");
        kymo_text_append_printable(out, name, plain);
        name += plain;
        for (; *name == ';'; name++)
            kymo_buffer_printf(out, "\\x3b");
    }
}

struct folder {
    struct kymo_tree tree;
    struct kymo_buffer labels; /* of the nodes in turn; each starts with a separator */
    KYMO_ARRAY(size_t) label_ends;
    KYMO_ARRAY(uint32_t) path;
    struct kymo_buffer pending;
};

static void folder_deinit(struct folder *folder)
{
    free(folder->tree.items);
    free(folder->label_ends.items);
    free(folder->path.items);
    kymo_buffer_deinit(&folder->labels);
    kymo_buffer_deinit(&folder->pending);
}

/* Labels each node, and leaves it only the weight that is not its children's. */
static bool prepare(struct folder *folder, const struct kymo_trace *trace)
{
    KYMO_ARRAY_FOREACH(node, &folder->tree) {
        if (node != folder->tree.items) {
            folder->tree.items[node->parent].weight -= node->weight;
            folder->tree.items[node->parent].ns -= node->ns;
        }
        kymo_buffer_append(&folder->labels, ";", 1);
        append_name(&folder->labels, kymo_trace_text(trace, node->name));
        kymo_buffer_append(&folder->labels, "_[k]", node->in_kernel ? strlen("_[k]") : 0);
        if (!KYMO_ARRAY_PUSH(&folder->label_ends, folder->labels.size))
            return false;
    }
    return !folder->labels.failed;
}

static void append_line(struct folder *folder, uint32_t node, uint64_t weight)
{
    for (; node; node = folder->tree.items[node].parent)
        folder->pending.failed |= !KYMO_ARRAY_PUSH(&folder->path, node);
    for (bool is_first = true; folder->path.count; is_first = false) {
        node = folder->path.items[--folder->path.count];
        size_t start = folder->label_ends.items[node - 1] + is_first;
        kymo_buffer_append(&folder->pending, folder->labels.data + start,
                           folder->label_ends.items[node] - start);
    }
    kymo_buffer_printf(&folder->pending, " %" PRIu64 "\n", weight);
}

struct kymo_error *kymo_export_folded(struct kymo_export *export)
{
    const struct kymo_weights *profile;
    struct kymo_error *err = kymo_export_read_profile(export, &profile);
    if (err)
        return err;
    KYMO_AUTO(folder_deinit) struct folder folder = { 0 };
    const struct kymo_trace *trace = &export->summary.trace;
    if (!kymo_weights_tree(profile, trace, &folder.tree) || !prepare(&folder, trace))
        return kymo_error_no_memory();
    for (uint32_t i = 1; !err && i < folder.tree.count; i++) {
        const struct kymo_tree_node *node = &folder.tree.items[i];
        if (node->weight)
            append_line(&folder, i, export->of_waits ? node->ns / KYMO_MICROSECOND : node->weight);
        err = kymo_export_commit(export, &folder.pending);
    }
    return err ? err : kymo_export_flush(export, &folder.pending);
}
