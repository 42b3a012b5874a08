/* Threads of our own, in the program's process. */
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

/* Replaces an id in the preloaded library's list of our threads, where 0 is a free place. */
void anyverbs_note_thread(pid_t old, pid_t new) __attribute__((weak));

struct anyv_thread_launch {
	void *(*run)(void *);
	void *argument;
	sem_t running;
};

static inline void *anyv_thread_enter(void *pointer)
{
	struct anyv_thread_launch *launch = pointer;
	void *(*run)(void *) = launch->run;
	void *argument = launch->argument, *result;

	if (anyverbs_note_thread)
		anyverbs_note_thread(0, gettid());
	sem_post(&launch->running);
	result = run(argument);
	if (anyverbs_note_thread)
		anyverbs_note_thread(gettid(), 0);
	return result;
}

/* The thread blocks every signal, since those are for the program's threads. 0 or -errno.
 *
 * It is running when this returns. Under ASan a starting thread takes the allocator's locks, and
 * a child forked just then would inherit them held. */
static inline int anyv_thread_start(pthread_t *thread, void *(*run)(void *), void *argument)
{
	struct anyv_thread_launch launch = { .run = run, .argument = argument };
	sigset_t all, saved;
	int error, cancel_state;

	sem_init(&launch.running, 0, 0);
	sigfillset(&all);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_sigmask(SIG_SETMASK, &all, &saved);
	error = pthread_create(thread, NULL, anyv_thread_enter, &launch);
	while (!error && sem_wait(&launch.running))
		continue;
	pthread_sigmask(SIG_SETMASK, &saved, NULL);
	pthread_setcancelstate(cancel_state, NULL);
	return -error;
}
