/* An engine's life, and its ways to wait. */
#include "ulp/completion/engine.h"

#include "base/thread.h"
#include "base/timer.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum { THREAD_BUDGET = 256 };
#define FOR_EVER (1ULL << 62)

int anyv_engine_create(struct ibv_context *context, enum anyv_engine_mode mode,
		       struct anyv_engine **out)
{
	struct anyv_engine *engine;

	if (mode > ANYV_ENGINE_ADAPTIVE)
		return -EINVAL;
	engine = malloc(sizeof(*engine));
	if (!engine)
		return -ENOMEM;
	*engine = (struct anyv_engine){ .context = context,
					.mode = mode,
					.lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
					.stop_fd = -1 };
	if (mode != ANYV_ENGINE_DIRECT) {
		engine->channel = ibv_create_comp_channel(context);
		if (!engine->channel || fcntl(engine->channel->fd, F_SETFL, O_NONBLOCK)) {
			int error = -errno;

			anyv_engine_destroy(engine);
			return error;
		}
	}
	*out = engine;
	return 0;
}

void anyv_engine_destroy(struct anyv_engine *engine)
{
	if (engine->stop_fd >= 0) {
		anyv_engine_lock(engine);
		engine->stopping = true;
		anyv_engine_unlock(engine);
		eventfd_write(engine->stop_fd, 1);
		pthread_join(engine->thread, NULL);
		close(engine->stop_fd);
	}
	anyv_engine_close_queues(engine);
	if (engine->channel)
		ibv_destroy_comp_channel(engine->channel);
	free(engine);
}

int anyv_engine_fd(const struct anyv_engine *engine)
{
	return engine->channel ? engine->channel->fd : -EINVAL;
}

void anyv_engine_lock(struct anyv_engine *engine)
{
	if (pthread_mutex_trylock(&engine->lock) == 0)
		return;
	engine->contenders++;
	pthread_mutex_lock(&engine->lock);
	engine->contenders--;
}

void anyv_engine_unlock(struct anyv_engine *engine)
{
	pthread_mutex_unlock(&engine->lock);
}

/* A mutex is not fair: a thread that spins would take it back before a sleeper has woken. */
static void let_others_in(struct anyv_engine *engine)
{
	if (!engine->contenders)
		return;
	anyv_engine_unlock(engine);
	while (engine->contenders)
		sched_yield();
	pthread_mutex_lock(&engine->lock);
}

static int sleep_for(struct anyv_engine *engine, uint64_t nanoseconds)
{
	struct pollfd ready[] = { { engine->channel->fd, POLLIN, 0 },
				  { engine->stop_fd, POLLIN, 0 } };
	struct timespec limit = { (time_t)(nanoseconds / ANYV_SECOND),
				  (long)(nanoseconds % ANYV_SECOND) };
	bool threaded = engine->stop_fd >= 0;
	int error;

	if (threaded)
		anyv_engine_unlock(engine);
	error = ppoll(ready, ANYV_COUNT(ready), &limit, NULL) < 0 ? -errno : 0;
	if (threaded)
		pthread_mutex_lock(&engine->lock);
	return error;
}

static int wait_for(struct anyv_engine *engine, int budget, uint64_t limit)
{
	int count = anyv_engine_poll(engine, budget);
	uint64_t start, waited = 0;

	if (count || !limit)
		return count;
	start = anyv_now();
	while (!count && waited < limit && !engine->stopping) {
		if (engine->mode == ANYV_ENGINE_DIRECT || waited < engine->spin.nanoseconds) {
			let_others_in(engine);
			count = anyv_engine_poll(engine, budget);
		} else {
			count = anyv_engine_arm(engine, budget);
			if (!count)
				count = sleep_for(engine, limit - waited);
		}
		waited = anyv_now() - start;
	}
	if (engine->mode == ANYV_ENGINE_ADAPTIVE)
		anyv_spin_learn(&engine->spin, waited);
	return count;
}

int anyv_engine_wait(struct anyv_engine *engine, int budget, int timeout_ms)
{
	if (engine->stop_fd >= 0)
		return -EBUSY;
	return wait_for(engine, budget, timeout_ms < 0 ? FOR_EVER : (unsigned)timeout_ms * ANYV_MS);
}

static void *serve(void *argument)
{
	struct anyv_engine *engine = argument;

	pthread_mutex_lock(&engine->lock);
	while (!engine->stopping) {
		int count = wait_for(engine, THREAD_BUDGET, FOR_EVER);

		/* A CQ that has overrun fails for good, and the others still need serving. */
		if (count < 0) {
			anyv_engine_unlock(engine);
			poll(NULL, 0, 1);
			pthread_mutex_lock(&engine->lock);
		}
		let_others_in(engine);
	}
	anyv_engine_unlock(engine);
	return NULL;
}

int anyv_engine_start(struct anyv_engine *engine)
{
	int error;

	if (engine->stop_fd >= 0)
		return -EBUSY;
	engine->stop_fd = eventfd(0, EFD_CLOEXEC);
	if (engine->stop_fd < 0)
		return -errno;
	error = anyv_thread_start(&engine->thread, serve, engine);
	if (error) {
		close(engine->stop_fd);
		engine->stop_fd = -1;
	}
	return error;
}
