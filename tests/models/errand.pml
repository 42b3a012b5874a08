/* The fence the other way round: a long errand, which link/shm/offer.c shares with a target's
 * link/shm/serve.c.
 *
 * The target may be stopped, resumed and killed at any step, and its system call may fail.
 * Claims: the requester returns, with every chunk copied, and the target does not touch its
 * memory afterwards. */
#define STATE 0
#define IOVEC 1
#define WORDS 2

#define TARGET 0
#define REQUESTER 1
#define THREADS 2

#include "memory.pml"

#define CHUNKS 3
/* The units of the state's fields. */
#define FRONT 1
#define BACK 4
#define HELD 16
#define CLOSED 32
#define front(state) ((state) % BACK)
#define back(state) ((state) % HELD / BACK)
#define any_free(state) (front(state) < back(state))

bool stopped, in_kernel, killed, returned;
bool copied[CHUNKS];

proctype target(byte me) provided (!stopped && !killed) {
	byte chunk;
	bool took, succeeded;

	do
	:: atomic {
			swap_if(any_free(load(STATE)) && !(load(STATE) & CLOSED), STATE,
				load(STATE) - BACK + HELD, took);
			chunk = back(load(STATE))
		};
		OMIT_IF(took, break);
		store(IOVEC, 1);
		fence() || MUTANT(no_fence_after_iovec);
		if
		:: load(STATE) & CLOSED && !MUTANT(closing_ignored) -> succeeded = false
		:: else ->
			in_kernel = true;
			if
			:: load(IOVEC) -> assert(!returned); copied[chunk] = true; succeeded = true
			:: succeeded = false
			fi;
			in_kernel = false
		fi;
		swap_if(true, STATE,
			load(STATE) - HELD + (succeeded || MUTANT(failed_chunk_kept) -> 0 : BACK),
			took);
		OMIT_IF(succeeded, break)
	od
}

proctype requester(byte me) {
	byte done, state;
	bool took;

	do
	:: copied[done] = true;
		done++;
		swap_if(any_free(load(STATE)), STATE, load(STATE) + FRONT, took);
		OMIT_IF(took, break)
	od;
	if
	:: !(load(STATE) & HELD)
	:: true ->
		swap_if(true, STATE, load(STATE) | CLOSED, took);
		OMIT_IF(MUTANT(iovec_not_emptied), store(IOVEC, 0));
		fence();
		!(load(STATE) & HELD) || killed || stopped || MUTANT(gives_up_on_a_running_target)
	fi;
	state = load(STATE);
	OMIT_IF(!(state & HELD && !MUTANT(held_chunk_left) || any_free(state)), copied[done] = true);
	d_step { assert(copied[0] && copied[1] && copied[2]); returned = true }
}

init {
	atomic {
		start();
		memory[STATE] = FRONT + CHUNKS * BACK;
		run target(TARGET);
		run requester(REQUESTER)
	};
	do
	:: d_step { !in_kernel && len(buffer[TARGET]) == 0; stopped = !stopped }
	:: d_step { !in_kernel && len(buffer[TARGET]) == 0; killed = true }; break
	:: break
	od;
	timeout;
	assert(returned)
}
