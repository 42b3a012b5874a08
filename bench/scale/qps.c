/* Many QPs between two processes, on one CQ in each; and threads with a CQ each. */
#include "rig.h"

#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DEPTH = 128, BATCHES = 21, ROUNDS = 5000, THREAD_MESSAGES = 1000000 };

struct side {
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct ibv_qp **qps;
	uint64_t *words;
};

static unsigned size;
static uint32_t *numbers;

static struct side open_side(struct ibv_pd *pd, unsigned qps)
{
	struct side side = { .cq = make_cq(pd, qps * (DEPTH + 1), NULL),
			     .qps = shared_memory(qps * sizeof(void *)),
			     .words = shared_memory(qps * sizeof(uint64_t)) };

	side.mr = register_memory(pd, side.words, qps * sizeof(uint64_t));
	return side;
}

/* Each QP ends with its receive queue full, having carried a message each way. */
static void connect_all(const struct side *side, unsigned rank)
{
	for (unsigned i = 0; i < size; i++) {
		side->qps[i] = make_qp(side->mr->pd, side->cq, DEPTH, true);
		numbers[2 * i + rank] = side->qps[i]->qp_num;
		for (unsigned posted = 0; posted < DEPTH; posted++)
			post_receive(side->qps[i], side->mr, &side->words[i]);
	}
	meet();
	for (unsigned i = 0; i < size; i++)
		connect_qp(side->qps[i], numbers[2 * i + !rank]);
	meet();
	for (unsigned i = 0; i < size; i++)
		post_send(side->qps[i], i + 1);
	for (unsigned completed = 0; completed < 2 * size;) {
		struct ibv_wc wc;

		completed += (unsigned)poll_once(side->cq, &wc);
	}
	for (unsigned i = 0; i < size; i++) {
		if (side->words[i] != i + 1)
			errx(1, "QP %u got the wrong message", i);
		post_receive(side->qps[i], side->mr, &side->words[i]);
	}
	meet();
}

/* As programs do at their end: every QP is flushed, and nobody polls what that leaves. */
static void destroy_all(const struct side *side)
{
	for (unsigned i = 0; i < size; i++)
		if (ibv_modify_qp(side->qps[i], &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR },
				  IBV_QP_STATE))
			errx(1, "cannot move QP %u to ERR", i);
	for (unsigned i = 0; i < size; i++)
		if (ibv_destroy_qp(side->qps[i]))
			errx(1, "cannot destroy QP %u", i);
	if (ibv_poll_cq(side->cq, 1, &(struct ibv_wc){ 0 }))
		errx(1, "a destroyed QP left a completion");
}

static void hold_qps(unsigned rank)
{
	struct side side = open_side(open_domain(), size);
	double before = resident_kib(), start;

	meet();
	start = now_us();
	connect_all(&side, rank);
	if (!rank) {
		report("setup", (now_us() - start) / size);
		report("memory", (resident_kib() - before) / size);
		report("descriptors", open_descriptors());
	}
	meet();
	start = now_us();
	destroy_all(&side);
	if (!rank)
		report("teardown", (now_us() - start) / size);
}

void run_qps(unsigned count)
{
	size = count;
	numbers = shared_memory(sizeof(*numbers) * 2 * size);
	run_processes(2, hold_qps);
}

static void bounce(unsigned rank)
{
	double times[BATCHES];
	struct side side;

	pin(rank);
	side = open_side(open_domain(), size);
	connect_all(&side, rank);
	for (unsigned batch = 0; batch < BATCHES; batch++) {
		double start = now_us();

		for (unsigned round = 0; round < ROUNDS; round++) {
			if (!rank)
				post_send(side.qps[0], round);
			await_receive(side.cq);
			if (side.words[0] != round)
				errx(1, "round %u got the wrong message", round);
			if (rank)
				post_send(side.qps[0], round);
			post_receive(side.qps[0], side.mr, side.words);
		}
		times[batch] = (now_us() - start) / ROUNDS / 2;
	}
	meet();
	if (!rank)
		report("latency", median(times, BATCHES));
}

void run_latency(unsigned qps)
{
	size = qps;
	numbers = shared_memory(sizeof(*numbers) * 2 * size);
	run_processes(2, bounce);
}

static uint32_t *beds; /* a futex for each process */

/* A wake that finds nobody asleep is repeated, or two quick processes would never sleep. */
static void wake_in_turn(unsigned rank)
{
	double *times = shared_memory(size * sizeof(*times));

	pin(rank);
	for (unsigned round = 0; round < size; round++) {
		double start = now_us();

		if (rank)
			syscall(SYS_futex, &beds[rank], FUTEX_WAIT, 0, NULL);
		while (!syscall(SYS_futex, &beds[!rank], FUTEX_WAKE, 1))
			continue;
		if (!rank)
			syscall(SYS_futex, &beds[rank], FUTEX_WAIT, 0, NULL);
		times[round] = (now_us() - start) / 2;
	}
	if (!rank)
		report("latency", median(times, size));
}

void run_futex(unsigned rounds)
{
	size = rounds;
	beds = shared_memory(2 * sizeof(*beds));
	run_processes(2, wake_in_turn);
}

static void *talk_to_self(void *pd)
{
	static atomic_uint started;
	struct side side = open_side(pd, 1);
	struct ibv_qp *qp = make_qp(pd, side.cq, DEPTH, true);

	pin(started++);
	connect_qp(qp, qp->qp_num);
	for (unsigned i = 0; i < THREAD_MESSAGES; i++) {
		post_receive(qp, side.mr, side.words);
		post_send(qp, i);
		await_receive(side.cq);
		if (side.words[0] != i)
			errx(1, "message %u is wrong", i);
	}
	return NULL;
}

void run_threads(unsigned count)
{
	pthread_t *threads = shared_memory(count * sizeof(*threads));
	struct ibv_pd *pd = open_domain();
	double start = now_us();

	for (unsigned i = 0; i < count; i++)
		if (pthread_create(&threads[i], NULL, talk_to_self, pd))
			errx(1, "cannot start thread %u", i);
	for (unsigned i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	report("rate", (double)count * THREAD_MESSAGES / (now_us() - start));
}
