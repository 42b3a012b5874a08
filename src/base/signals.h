/* Puts the program's signal handlers off while a socket call has locks, as the kernel does until a
 * system call returns. The preloaded library does it; without that, these do nothing. */
#pragma once

/* From now on the process's handlers can be put off. Repeating it does nothing. */
void anyverbs_wrap_handlers(void) __attribute__((weak));
/* Adds +1 or -1 to the thread's count. At 0 the handlers that were put off run, and may jump. It
 * makes a system call only for those. */
void anyverbs_hold_signals(int change) __attribute__((weak));

static inline void anyv_signals_wrap(void)
{
	if (anyverbs_wrap_handlers)
		anyverbs_wrap_handlers();
}

static inline void anyv_signals_hold(void)
{
	if (anyverbs_hold_signals)
		anyverbs_hold_signals(1);
}

static inline void anyv_signals_release(void)
{
	if (anyverbs_hold_signals)
		anyverbs_hold_signals(-1);
}
