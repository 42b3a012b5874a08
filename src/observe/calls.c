#include "observe/calls.h"

#define KIND(name, is_set_up, error, failure) { #name, is_set_up, error, ANYV_GIVES_##failure },

const struct anyv_call_kind anyv_call_kinds[ANYV_CALL_COUNT] = { ANYV_FALLIBLE_CALLS(
	KIND) ANYV_INFALLIBLE_CALLS(KIND) };
