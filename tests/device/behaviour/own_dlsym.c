/* A library that stands in for dlsym(), as GPU tools do, between the preloaded one and libc; and
 * with -DPROGRAM, what links it. */
#include <dlfcn.h>
#include <string.h>

#ifdef PROGRAM
int main(void)
{
	return !dlsym(RTLD_DEFAULT, "invented");
}
#else
__attribute__((visibility("default"))) void *dlsym(void *handle, const char *name)
{
	static char invented;
	__typeof__(dlsym) *next = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");

	next = next ? next : dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
	return strcmp(name, "invented") ? next(handle, name) : &invented;
}
#endif
