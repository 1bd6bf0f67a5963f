/*
 * `kymo --complete WORD...`, which the shells' scripts in packaging/ call. The words are those
 * after "kymo", up to the one being completed, which may be empty.
 *
 * The first line of the answer is a kind and a number:
 *
 *   command N   a command line of its own starts at the Nth word
 *   words N     each further line is a word, a tab and a description; one that ends in = goes on
 *   files N     and likewise folders, programs, pids, users and groups, which the shell lists
 *
 * For all but `command`, N counts the leading bytes of the last word that stay as they are.
 */
#pragma once

#include <stddef.h>

void kymo_complete(char *const *words, size_t count);
