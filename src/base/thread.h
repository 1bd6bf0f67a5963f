#pragma once

#include <pthread.h>

#include "base/error.h"

/* Starts a named thread that takes no signals but SIGBUS. */
struct kymo_error *kymo_thread_start(const char *name, void *(*run)(void *), void *argument,
                                     pthread_t *out);
