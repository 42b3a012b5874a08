/* Threads of our own, in the program's process. */
#pragma once

#include <pthread.h>
#include <signal.h>

/* The thread blocks every signal, since those are for the program's threads. 0 or -errno. */
static inline int anyv_thread_start(pthread_t *thread, void *(*run)(void *), void *argument)
{
	sigset_t all, saved;
	int error;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &saved);
	error = pthread_create(thread, NULL, run, argument);
	pthread_sigmask(SIG_SETMASK, &saved, NULL);
	return -error;
}
