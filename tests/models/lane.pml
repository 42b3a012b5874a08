/* Noticing a message: the ready bit and the doorbell of link/shm/outbox.[ch], against the sweep of
 * idle lanes in link/shm/inbox.c and the library thread's sleep in link/progress.c.
 *
 * A peer sends two packets, while the library thread drains, sweeps and sleeps.
 * Claims: a poll, which takes no lock, finds each packet that was sent before it and is still in
 * the lane; and the thread does not sleep for good on one. */
#define STAMP 0 /* the number published */
#define MARK 1
#define POLLED 2
#define READY 3
#define ASLEEP 4
#define LISTED 5
#define CHANGES 6
#define NEXT 7
#define WORDS 8

#define PEER 0
#define LIBRARY 1
#define THREADS 2

#include "memory.pml"

#define MESSAGES 2
#define IDLE_WAKINGS 2
#define NAPS 4

byte sent;
bool doorbell;
bool polling; /* the program does, so the library thread only naps */

proctype peer(byte me) {
	byte rung, sleep;

	do
	:: d_step { sent < MESSAGES; memory[MARK]++ }; /* a fence follows the mark */
		store(STAMP, sent + 1);
		if
		:: load(POLLED) || MUTANT(ready_bit_not_set)
		:: else -> atomic { exchange(READY, 1, sleep); sleep = 0 }
		fi;
		d_step { fence() || MUTANT(no_fence_before_ringing); sleep = load(ASLEEP) };
		d_step {
			fence();
			OMIT_IF(!sleep || sleep == rung, rung = sleep; doorbell = true);
			sleep = 0
		};
		d_step { memory[MARK]++; sent++ }
	od
}

/* Only a poll reads these, and they stay in order, so buffering them would add nothing. */
#define publish(word, value) memory[word] = value
#define note_change() publish(CHANGES, load(CHANGES) + polling)
#define has_slot() (load(STAMP) > load(NEXT))

inline poll_ready_lanes() {
	note_change();
	atomic { exchange(READY, 0, old); old = 0 };
	if
	:: d_step { has_slot() && has_room(); enqueue(POLLED, 1); publish(LISTED, 1) }
	:: !has_slot()
	fi;
	note_change()
}

inline sweep() {
	exchange(POLLED, 0, old);
	if
	:: d_step { old && (fence() || MUTANT(sweep_reads_mark_early));
		    mark_at_sweep = load(MARK); old = 0 }
	:: !old && mark_at_sweep % 2 && mark_at_sweep == load(MARK) && !MUTANT(sweep_ignores_mark)
	:: !old && (mark_at_sweep % 2 == 0 || mark_at_sweep != load(MARK) ||
		    MUTANT(sweep_ignores_mark)) ->
		if
		:: has_slot() && !MUTANT(sweep_takes_no_last_look)
		:: else -> note_change(); publish(LISTED, 0); note_change()
		fi
	fi
}

inline drain() {
	OMIT_IF(!load(READY), poll_ready_lanes());
	do
	:: d_step { load(LISTED) && has_slot(); publish(NEXT, load(NEXT) + 1) }
	:: !(load(LISTED) && has_slot()) -> break
	od;
	if
	:: load(LISTED) -> sweep()
	:: skip
	fi
}

proctype library(byte me) {
	byte sleeps, wakings, mark_at_sweep, old;

	do
	:: d_step { polling && wakings < NAPS; wakings++ };
		drain()
	:: d_step {
			!polling && has_room();
			sleeps = (MUTANT(sleeps_look_alike) -> 1 : sleeps + 1);
			enqueue(ASLEEP, sleeps)
		};
		fence() || MUTANT(no_fence_before_last_look);
		drain();
		if
		:: d_step { doorbell; doorbell = false }
		:: d_step { wakings < IDLE_WAKINGS; wakings++ }
		:: d_step { wakings < IDLE_WAKINGS; wakings = IDLE_WAKINGS };
			if
			:: d_step { doorbell; doorbell = false }
			:: timeout -> break
			fi
		:: timeout -> break
		fi
	od;
	assert(load(NEXT) == MESSAGES)
}

/* anyv_inbox_has_work(), in a thread that stores nothing. */
proctype poll() {
	byte due, changes, next;

	d_step { sent > memory[NEXT]; due = sent; changes = memory[CHANGES] };
	if
	:: memory[LISTED] ->
		next = memory[NEXT];
		if
		:: memory[STAMP] > next -> goto found
		:: else
		fi
	:: else
	fi;
	if
	:: memory[READY] -> goto found
	:: else
	fi;
	assert(memory[NEXT] >= due ||
	       !MUTANT(poll_ignores_changes) && (changes % 2 || changes != memory[CHANGES]));
found:
	atomic { due = 0; changes = 0; next = 0 }
}

init {
	atomic {
		start();
		run peer(PEER);
		run library(LIBRARY);
		if
		:: polling = true; run poll()
		:: skip
		fi
	}
}
