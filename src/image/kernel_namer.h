/*
 * Has the kernel name one address, through a BPF program that is run by hand and attached nowhere.
 *
 * The kernel takes 35 ms or more to print all of /proc/kallsyms, and a recording needs a few
 * hundred of its names. This needs Linux 5.14, CAP_BPF and CAP_PERFMON.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define KYMO_KERNEL_NAME_SIZE 256

struct kymo_kernel_name {
    uint64_t address;
    char text[KYMO_KERNEL_NAME_SIZE]; /* printk's %pS: "name+0xOFFSET/0xSIZE", or "0xADDRESS" */
};

/* A descriptor for the caller to close, or -1. */
int kymo_kernel_namer_open(void);

/* Fills in `name->text` from `name->address`. */
bool kymo_kernel_namer_run(int namer, struct kymo_kernel_name *name);
