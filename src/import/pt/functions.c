#include "import/pt/functions.h"

#include <fnmatch.h>
#include <inttypes.h>

struct known {
    struct kymo_pt_function function;
    char name[];
};

void kymo_pt_files_deinit(struct kymo_pt_files *files)
{
    for (size_t i = 0; i < files->all.count; i++) {
        struct kymo_pt_file *file = files->all.items[i];
        KYMO_MAP_FOREACH(entry, &file->functions)
            free(entry->pointer);
        kymo_map_deinit(&file->functions);
        kymo_map_deinit(&file->place_numbers);
        free(file->places.items);
        free(file->bounds.functions.items);
        kymo_close_fd(&file->fd);
        kymo_binary_unref(file->binary);
        free(file);
    }
    free(files->all.items);
    kymo_map_deinit(&files->by_serial);
}

struct kymo_pt_file *kymo_pt_files_add(struct kymo_pt_files *files, struct kymo_binary *binary)
{
    struct kymo_pt_file *file = kymo_map_get(&files->by_serial, binary->serial);
    if (file)
        return file;
    file = malloc(sizeof(*file));
    if (!file || !KYMO_ARRAY_PUSH(&files->all, file)) {
        free(file);
        return NULL;
    }
    *file = (struct kymo_pt_file){ .binary = kymo_binary_ref(binary),
                                   .lock = PTHREAD_MUTEX_INITIALIZER,
                                   .fd = -1 };
    return kymo_map_put(&files->by_serial, binary->serial, file) ? file : NULL;
}

int kymo_pt_file_descriptor(struct kymo_pt_file *file)
{
    pthread_mutex_lock(&file->lock);
    if (!file->was_opened)
        file->fd = kymo_binary_descriptor(file->binary);
    file->was_opened = true;
    pthread_mutex_unlock(&file->lock);
    return file->fd;
}

static enum kymo_pt_role role_of(const char *name)
{
    static const struct {
        const char *pattern;
        enum kymo_pt_role role;
    } roles[] = {
        { "*setjmp", KYMO_PT_SETJMP },
        { "_Unwind_RaiseException", KYMO_PT_THROWS },
        { "_Unwind_ForcedUnwind", KYMO_PT_THROWS },
        { "_Unwind_Resume", KYMO_PT_GOES_ON },
        { "gogo", KYMO_PT_SWITCHES_STACK }, /* Go's scheduler */
        { "swapcontext", KYMO_PT_SWITCHES_STACK },
        { "__swapcontext", KYMO_PT_SWITCHES_STACK },
        { "setcontext", KYMO_PT_SWITCHES_STACK },
        { "__setcontext", KYMO_PT_SWITCHES_STACK },
    };
    for (size_t i = 0; i < KYMO_COUNT(roles); i++)
        if (fnmatch(roles[i].pattern, name, 0) == 0)
            return roles[i].role;
    return KYMO_PT_ORDINARY;
}

static struct known *find_function(struct kymo_pt_file *file, struct kymo_buffer *name,
                                   enum kymo_pt_role role)
{
    const char *text = kymo_buffer_text(name);
    if (name->failed)
        return NULL;
    uint64_t key = kymo_hash_bytes(text, name->size);
    struct known *known = kymo_map_get(&file->functions, key);
    if (known)
        return known;
    known = malloc(sizeof(*known) + name->size + 1);
    if (!known || !kymo_map_put(&file->functions, key, known)) {
        free(known);
        return NULL;
    }
    known->function = (struct kymo_pt_function){
        .name = memcpy(known->name, text, name->size + 1),
        .identity = role == KYMO_PT_UNNAMED ? (void *)file : known,
        .file = file,
        .role = role,
    };
    return known;
}

/* What is known of the code at an address. */
struct facts {
    struct kymo_buffer name;
    enum kymo_pt_role role;
    bool is_entry;
    struct kymo_range range; /* where all but `is_entry` and an UNNAMED name are the same */
};

static bool read_symbol(struct kymo_pt_file *file, uint64_t address, struct facts *facts)
{
    uint64_t start;
    if (!kymo_binary_symbol(file->binary, address, &facts->name, &start))
        return false;
    /* Compilers move a function's rare paths to "NAME.cold" or "NAME.cold.1". */
    const char *name = kymo_buffer_text(&facts->name), *cold = strstr(name, ".cold");
    bool is_cold = cold && (!cold[5] || cold[5] == '.');
    if (is_cold)
        facts->name.size = (size_t)(cold - name);
    facts->role = role_of(kymo_buffer_text(&facts->name));
    facts->is_entry = !is_cold && start == address;
    return true;
}

static void read_bounds(struct kymo_pt_file *file, uint64_t address, struct facts *facts)
{
    if (!file->has_bounds && !(file->has_bounds = kymo_bounds_read(file->fd, &file->bounds)))
        facts->name.failed = true;
    struct kymo_range range;
    bool is_known = kymo_bounds_find(&file->bounds, address, &range);
    kymo_buffer_printf(&facts->name, "%s+0x%" PRIx64, basename(file->binary->path),
                       is_known ? range.start : address);
    facts->role = is_known ? KYMO_PT_STRIPPED : KYMO_PT_UNNAMED;
    facts->is_entry = is_known && range.start == address;
    facts->range.start = KYMO_MAX(facts->range.start, range.start);
    facts->range.end = KYMO_MIN(facts->range.end, range.end);
}

/* Returns the number of the place, or 0 when out of memory. */
static size_t add_place(struct kymo_pt_file *file, uint64_t address)
{
    struct facts facts = { .range = kymo_binary_symbol_range(file->binary, address) };
    if (!read_symbol(file, address, &facts))
        read_bounds(file, address, &facts);
    struct known *known = find_function(file, &facts.name, facts.role);
    kymo_buffer_deinit(&facts.name);
    if (!known)
        return 0;
    struct kymo_pt_place place = { &known->function, facts.is_entry,
                                   (uint16_t)KYMO_MIN(address - facts.range.start, UINT16_MAX),
                                   (uint16_t)KYMO_MIN(facts.range.end - address, UINT16_MAX) };
    bool is_kept = KYMO_ARRAY_PUSH(&file->places, place) &&
                   kymo_map_put_number(&file->place_numbers, address, file->places.count);
    return is_kept ? file->places.count : 0;
}

bool kymo_pt_file_place(struct kymo_pt_file *file, uint64_t address, struct kymo_pt_place *out)
{
    *out = (struct kymo_pt_place){ 0 };
    if (kymo_pt_file_descriptor(file) < 0) {
        file->was_missed = true;
        return true;
    }
    pthread_mutex_lock(&file->lock);
    size_t number = kymo_map_get_number(&file->place_numbers, address);
    number = number ? number : add_place(file, address);
    if (number)
        *out = file->places.items[number - 1];
    pthread_mutex_unlock(&file->lock);
    return number;
}
