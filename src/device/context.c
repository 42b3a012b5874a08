#include "device/context.h"

#include "device/health.h"
#include "fabric/member.h"
#include "observe/log.h"
#include "observe/rules.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/uio.h>
#include <unistd.h>

struct waiting_event {
	struct anyv_node node;
	struct ibv_async_event event;
	uint32_t *reported;
};

struct anyv_list anyv_contexts;

/* Its count is the number of waiting events. */
static int open_event_fd(void)
{
	return eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
}

static void drop_events(struct anyv_context *context)
{
	for (struct anyv_node *node; (node = anyv_list_pop(&context->events));)
		free(ANYV_CONTAINER(node, struct waiting_event, node));
}

static void lock_events(void)
{
	anyv_list_for_each (node, &anyv_contexts)
		anyv_lock(&ANYV_CONTAINER(node, struct anyv_context, node)->event_lock);
}

static void unlock_events(void)
{
	anyv_list_for_each (node, &anyv_contexts)
		anyv_unlock(&ANYV_CONTAINER(node, struct anyv_context, node)->event_lock);
}

/* A child goes on using its parent's contexts, with events of its own. */
static void separate_events(void)
{
	anyv_list_for_each (node, &anyv_contexts) {
		struct anyv_context *context = ANYV_CONTAINER(node, struct anyv_context, node);
		int inherited = context->verbs.context.async_fd, own = open_event_fd();

		drop_events(context);
		anyv_lock_forget_waiters(&context->event_lock);
		if (own < 0)
			continue;
		fcntl(own, F_SETFL, fcntl(inherited, F_GETFL));
		dup3(own, inherited, O_CLOEXEC);
		close(own);
	}
	unlock_events();
}

int anyv_context_open(struct anyv_device *device, struct anyv_context **opened)
{
	static struct anyv_fork_hook hook = { .prepare = lock_events,
					      .parent = unlock_events,
					      .child = separate_events };
	int error = anyv_device_check_alive();
	struct anyv_context *context = error ? NULL : calloc(1, sizeof(*context));
	struct ibv_context *verbs;

	if (!context)
		return error ? error : -ENOMEM;
	verbs = &context->verbs.context;
	verbs->async_fd = open_event_fd();
	/* No command goes through it, but programs expect to be able to duplicate it. */
	verbs->cmd_fd = eventfd(0, EFD_CLOEXEC);
	if (verbs->async_fd < 0 || verbs->cmd_fd < 0) {
		error = errno;
		anyv_context_close(context);
		return anyv_fail(error, "open_device: cannot make a descriptor: %s",
				 strerror(error));
	}
	context->device = device;
	verbs->device = &device->verbs;
	verbs->num_comp_vectors = ANYV_COMP_VECTORS;
	pthread_mutex_init(&verbs->mutex, NULL);
	anyv_loop_on_fork(&hook);
	anyv_list_append(&anyv_contexts, &context->node);
	/* Only a member has the thread that makes events happen. */
	if (anyv_rules_have(ANYV_RULES_EVENT))
		anyv_device_join();
	*opened = context;
	return 0;
}

/* Newest first suits most dependencies; an object that is still in use waits for another round. */
static void destroy_objects(struct anyv_context *context)
{
	for (bool progress = true; progress;) {
		progress = false;
		for (struct anyv_node *node = context->objects.last, *older; node; node = older) {
			struct anyv_object *object = ANYV_CONTAINER(node, struct anyv_object, node);

			older = node->previous;
			progress |= !object->destroy(object);
		}
	}
}

void anyv_context_close(struct anyv_context *context)
{
	destroy_objects(context);
	/* What is left is used from another context, and keeps this one's memory. */
	if (context->objects.first)
		return;
	anyv_list_remove(&anyv_contexts, &context->node);
	drop_events(context);
	if (context->verbs.context.async_fd >= 0)
		close(context->verbs.context.async_fd);
	if (context->verbs.context.cmd_fd >= 0)
		close(context->verbs.context.cmd_fd);
	free(context);
}

void anyv_object_add(struct anyv_object *object, struct ibv_context *context,
		     int (*destroy)(struct anyv_object *object))
{
	object->context = anyv_context_of(context);
	object->generation = anyv_fork_generation;
	object->destroy = destroy;
	anyv_list_append(&object->context->objects, &object->node);
}

void anyv_object_remove(struct anyv_object *object)
{
	anyv_list_remove(&object->context->objects, &object->node);
}

int anyv_refuse_inherited(const char *what)
{
	return anyv_fail(
		EINVAL,
		"this %s was made before fork(); a child keeps its parent's contexts and protection domains, and must make the rest anew",
		what);
}

void anyv_event_raise(struct anyv_context *context, struct ibv_async_event event,
		      uint32_t *reported)
{
	struct waiting_event *waiting = calloc(1, sizeof(*waiting));
	int cancel_state;

	if (!waiting) {
		anyv_explain("out of memory: asynchronous event %d is lost", event.event_type);
		return;
	}
	waiting->event = event;
	waiting->reported = reported;
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	anyv_lock(&context->event_lock);
	anyv_list_append(&context->events, &waiting->node);
	eventfd_write(context->verbs.context.async_fd, 1);
	anyv_unlock(&context->event_lock);
	pthread_setcancelstate(cancel_state, NULL);
}

void anyv_events_withdraw(struct anyv_context *context, const uint32_t *reported)
{
	eventfd_t count;

	anyv_lock(&context->event_lock);
	anyv_list_for_each (node, &context->events) {
		struct waiting_event *waiting = ANYV_CONTAINER(node, struct waiting_event, node);

		if (waiting->reported != reported)
			continue;
		anyv_list_remove(&context->events, node);
		free(waiting);
		/* A reader may have taken the count already, and will then find no event. */
		preadv2(context->verbs.context.async_fd, &(struct iovec){ &count, sizeof(count) },
			1, -1, RWF_NOWAIT);
	}
	anyv_unlock(&context->event_lock);
}

int anyv_event_take(struct anyv_context *context, struct ibv_async_event *event)
{
	struct anyv_node *node = NULL;

	/* A program that only waits for events must be within reach of `anyverbs fault`. */
	if (!anyv_member_self()) {
		anyv_loop_lock();
		anyv_device_join();
		anyv_loop_unlock();
	}
	while (!node) {
		if (eventfd_read(context->verbs.context.async_fd, &(eventfd_t){ 0 }))
			return -errno;
		anyv_lock(&context->event_lock);
		node = anyv_list_pop(&context->events);
		if (node) {
			struct waiting_event *waiting =
				ANYV_CONTAINER(node, struct waiting_event, node);

			*event = waiting->event;
			++*waiting->reported;
			free(waiting);
		}
		anyv_unlock(&context->event_lock);
	}
	return 0;
}
