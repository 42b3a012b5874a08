/* Finds the definition that an interposer stands in for. */
#pragma once

#include <dlfcn.h>
#include <stdatomic.h>
#include <stdbool.h>

/* The version of libc's oldest symbols. */
#ifdef __x86_64__
#define FIRST_GLIBC "GLIBC_2.2.5"
#else
#define FIRST_GLIBC "GLIBC_2.17"
#endif

typedef void (*function)(void);

static inline function find_next(_Atomic function *cache, const char *name)
{
	function next = atomic_load_explicit(cache, memory_order_relaxed);

	if (!next) {
		next = (function)dlsym(RTLD_NEXT, name);
		atomic_store_explicit(cache, next, memory_order_relaxed);
	}
	return next;
}

/* For the allocator's functions, which are called before any constructor. dlsym() may call them
 * too, and copes with a failure. */
static inline bool has_next(_Atomic function *cache, const char *name)
{
	static _Thread_local __attribute__((tls_model("initial-exec"))) volatile bool is_looking;

	if (!atomic_load_explicit(cache, memory_order_relaxed) && !is_looking) {
		is_looking = true;
		find_next(cache, name);
		is_looking = false;
	}
	return atomic_load_explicit(cache, memory_order_relaxed);
}

#define HAS_NEXT(name) has_next(&next_##name, #name)
#define NEXT(name) ((__typeof__(name) *)find_next(&next_##name, #name))

/* Looked up at load, since dlsym is unsafe in a signal handler and clears dlerror(); and on demand,
 * for the constructors that run before ours. */
#define DECLARE_NEXT(name) \
	static _Atomic function next_##name; \
	__attribute__((constructor)) static void find_##name(void) \
	{ \
		find_next(&next_##name, #name); \
	}
