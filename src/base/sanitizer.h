#pragma once

void __sanitizer_print_stack_trace(void) __attribute__((weak, visibility("default")));

/* An address in the code of the sanitizer that the program runs under; or NULL. */
static inline const void *anyv_sanitizer(void)
{
	return (const void *)__sanitizer_print_stack_trace;
}
