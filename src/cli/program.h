/* Standing in for the user's program, at its start and at its end. */
#pragma once

#include <stdnoreturn.h>

noreturn void anyv_become(char **program);

/* Ends as a child did: with its status, or by its signal. */
noreturn void anyv_end_as(int wait_status);
