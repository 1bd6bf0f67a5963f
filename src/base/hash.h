/* Hashes for tables. They are keyed per run, so outside input cannot be made to collide. */
#pragma once

#include <stddef.h>
#include <stdint.h>

extern uint64_t kymo_hash_key;

static inline uint64_t kymo_hash_fold(uint64_t a, uint64_t b)
{
    unsigned __int128 product = (unsigned __int128)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t kymo_hash_u64(uint64_t value)
{
    /* One round leaves evenly spaced keys in clusters. */
    uint64_t once = kymo_hash_fold(value ^ kymo_hash_key, 0x9e3779b97f4a7c15);
    return kymo_hash_fold(once, 0xd1342543de82ef95);
}

uint64_t kymo_hash_bytes(const void *bytes, size_t size);
