/* A program that links this has it between the preloaded library and libc. */
#include <dlfcn.h>

__attribute__((visibility("default"))) void (*after_dlclose)(void);

__attribute__((visibility("default"))) int dlclose(void *handle)
{
	int result = ((int (*)(void *))dlsym(RTLD_NEXT, "dlclose"))(handle);

	if (after_dlclose)
		after_dlclose();
	return result;
}
