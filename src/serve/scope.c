#include "serve/scope.h"

#include <fnmatch.h>

/* A pattern is for a program's whole path if it starts with a slash, and else for its name. */
static bool matches(char *const *patterns, size_t pattern_count, const int32_t *pids,
                    size_t pid_count, const struct kymo_process *process)
{
    size_t size;
    const char *path = kymo_process_command(process, &size);
    /* Of a short process, only the name may be known. */
    bool has_path = path && memchr(path, '\0', size);
    const char *name = has_path ? basename(path) : kymo_process_name(process);
    for (size_t i = 0; i < pattern_count; i++) {
        bool by_path = has_path && *patterns[i] == '/';
        if (!fnmatch(by_path ? patterns[i] : basename(patterns[i]), by_path ? path : name,
                     FNM_NOESCAPE))
            return true;
    }
    for (size_t i = 0; i < pid_count; i++)
        if (pids[i] == process->pid)
            return true;
    return false;
}

/* Older configs have the same four fields outside the scope. */
#define INCLUDES(scope, process)                                                          \
    (!matches((scope)->exclude_cmdline, (scope)->n_exclude_cmdline, (scope)->exclude_pid, \
              (scope)->n_exclude_pid, process) &&                                         \
     (!((scope)->n_target_cmdline + (scope)->n_target_pid) ||                             \
      matches((scope)->target_cmdline, (scope)->n_target_cmdline, (scope)->target_pid,    \
              (scope)->n_target_pid, process)))

bool kymo_scope_includes(const void *config, const struct kymo_process *process)
{
    const Kymo__Tc__Perf *perf = config;
    const Kymo__Tc__Scope *scope =
        perf->callstack_sampling ? perf->callstack_sampling->scope : NULL;
    return scope ? INCLUDES(scope, process) : INCLUDES(perf, process);
}
