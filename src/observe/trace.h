/* --trace: a line on stderr for each call that the program makes. */
#pragma once

#include "observe/watch.h"

#include <stdio.h>

/* Decodes the arguments into call->trace, since the call may free or change them. */
void anyv_trace_begin(struct anyv_call *call);

/* Prints the line, with what the call gave back. */
void anyv_trace_end(struct anyv_call *call, int error);

/* A line of its own for what no call record holds: the requests of an ibv_wr_* batch, and the
 * completion that ibv_start_poll or ibv_next_poll has chosen. */
void anyv_trace_aside(const char *label, enum anyv_type type, const void *value);

/* trace_values.c. `mask` picks the fields of an ibv_qp_attr; of others, those that are not 0. */
void anyv_trace_pointer(FILE *out, enum anyv_type type, const void *value, int mask);

/* A number is decoded by the name of its parameter. */
void anyv_trace_number(FILE *out, const char *name, uint64_t value);
