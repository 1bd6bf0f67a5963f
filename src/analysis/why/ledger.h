/* An account while it is being made. */
#pragma once

#include "analysis/why/account.h"

struct kymo_ledger {
    const struct kymo_evidence *evidence;
    const struct kymo_seen_thread *seen;
    struct kymo_account *account;
    struct kymo_intern keys; /* of the causes, in their order */
    struct kymo_map stack_counts;
    struct kymo_map shown;              /* by stack: what its kernel frames say of a wait */
    struct kymo_periods_reader stretch; /* among those of `seen` */
    struct kymo_periods queueings;      /* of the CPU */
    uint64_t running_ns, sampled_ns, samples;
    bool failed; /* memory ran out */
};

/* Splits a period among causes. Running and runnable time waits for kymo_ledger_settle(). */
void kymo_ledger_enter(struct kymo_ledger *ledger, struct kymo_period period);
void kymo_ledger_settle(struct kymo_ledger *ledger);
void kymo_ledger_deinit(struct kymo_ledger *ledger);
