/* The revocation fence: anyv_link_fence() in link/shm/fence.c against anyv_peer_enter() and the
 * copies of link/shm/copy.c.
 *
 * The owner withdraws two keys in turn. The peer makes two requests of two steps each, on either
 * path, and may be stopped, resumed and killed at any step.
 * Claims: the fence returns. After that, no system call touches the key's memory, and a peer that
 * was stopped in the middle of a mapped copy finishes one step at most. */
#define MARK 0
#define DEFUSED 1
#define IOVEC 2
#define WITHDRAWN 3 /* for each key */
#define WORDS 5

#define PEER 0
#define OWNER 1
#define THREADS 2

#include "memory.pml"

bool stopped, in_kernel;
bool mutex_released, sockets_closed; /* the first and the last sign of the peer's death */
bool stalled;
bool revoked[2]; /* the fence has returned */
bool excused;    /* the peer was stopped between its look at DEFUSED and its mapped copy */
bool in_mapped_step;

inline copy_by_call() {
	store(IOVEC, 1);
	fence() || MUTANT(no_fence_after_iovecs);
	if
	:: !MUTANT(call_ignores_defusing) && load(DEFUSED) == mark -> break
	:: else
	fi;
	in_kernel = true;
	if
	:: load(IOVEC) -> assert(!revoked[key])
	:: else
	fi;
	in_kernel = false
}

inline copy_mapped() {
	if
	:: d_step { MUTANT(mapped_copy_ignores_defusing) || load(DEFUSED) != mark;
		    in_mapped_step = true }
	:: else -> break
	fi;
	d_step { assert(!revoked[key] || excused); in_mapped_step = false; excused = false }
}

proctype peer(byte me) provided (!stopped && !sockets_closed) {
	byte mark, key, step;

	do
	:: mark < 4 ->
		if
		:: key = 0
		:: key = 1
		fi;
		mark++;
		store(MARK, mark);
		fence() || MUTANT(no_fence_after_marking);
		do
		:: step == 0 && load(WITHDRAWN + key) || step == 2 -> break
		:: else ->
			if
			:: true -> copy_by_call()
			:: true -> copy_mapped()
			fi;
			step++
		od;
		atomic { mark++; step = 0; key = 0 };
		store(MARK, mark)
	od
}

inline defuse() {
	store(DEFUSED, mark);
	fence();
	OMIT_IF(MUTANT(iovecs_not_emptied), store(IOVEC, 0));
	fence()
}

#define is_gone() (sockets_closed || mutex_released && MUTANT(death_taken_from_the_mutex))

/* Where /proc cannot show the peer, two seconds stand in for the sight of a stop. */
inline wait_for_mark() {
	if
	:: load(MARK) != mark || is_gone()
	:: !MUTANT(never_gives_up) ->
		defuse();
		if
		:: load(MARK) != mark || is_gone()
		:: stopped || MUTANT(gives_up_on_a_running_peer) -> stalled = true
		fi
	fi
}

proctype owner(byte me) {
	byte key, mark;

	for (key : 0 .. 1) {
		store(WITHDRAWN + key, 1);
		fence() || MUTANT(no_fence_after_withdrawing);
		mark = load(MARK);
		if
		:: mark % 2 ->
			stalled = stalled && (MUTANT(stalled_for_good) || load(MARK) == load(DEFUSED));
			OMIT_IF(stalled, wait_for_mark())
		:: else
		fi;
		d_step { revoked[key] = true; mark = 0 }
	}
}

init {
	atomic {
		start();
		run peer(PEER);
		run owner(OWNER)
	};
	/* A thread stops or ends only outside a system call, and with its stores made. */
	do
	:: d_step { !stopped && !in_kernel && len(buffer[PEER]) == 0; stopped = true;
		    excused = in_mapped_step }
	:: d_step { stopped; stopped = false }
	:: d_step { !mutex_released; mutex_released = true }
	:: d_step { mutex_released && !in_kernel && len(buffer[PEER]) == 0; sockets_closed = true };
		break
	:: !mutex_released -> break
	od;
	timeout;
	assert(revoked[0] && revoked[1])
}
