/* The fault rules in force in this process: those of its settings, and those injected since.
 * Asking takes no lock and works on any thread. A forked child keeps the rules and their counts. */
#pragma once

#include "base/lock.h"

enum anyv_rule_class {
	ANYV_RULES_CALL = 1 << 0,
	ANYV_RULES_SEND = 1 << 1,
	ANYV_RULES_RECEIVE = 1 << 2,
	ANYV_RULES_PACKET = 1 << 3,
	ANYV_RULES_EVENT = 1 << 4,
	ANYV_RULES_REJECT = 1 << 5,
};

extern atomic_uint anyv_rule_classes;

static inline bool anyv_rules_have(unsigned classes)
{
	return anyv_unlikely(anyv_load(&anyv_rule_classes) & classes);
}

/* Takes in the rules of the settings, the first time. Until then there are none, and `after`
 * counts from here. */
void anyv_rules_load(void);

/* `changed` runs whenever rules are injected or cleared, on the library thread with the loop lock,
 * and before `anyverbs fault` returns. It is for calls that have no branch to spare, and are swapped
 * instead. There is one such function for the process. */
void anyv_rules_watch(void (*changed)(void));

/* Counts a call, which is an index of observe/calls.h. Returns 0, or the positive errno that it
 * must fail with: `usual` if the rule names none. The failure has been explained. */
int anyv_rules_fail_call(unsigned call, int usual);
