/* What a runtime that does without libc puts into a program. */
#include <stddef.h>
#include <sys/syscall.h>

__attribute__((used)) static long own_munmap(void *address, size_t length)
{
#ifdef __x86_64__
	long result;

	__asm__ volatile("syscall"
			 : "=a"(result)
			 : "a"(SYS_munmap), "D"(address), "S"(length)
			 : "rcx", "r11", "memory");
#else
	register long number __asm__("x8") = SYS_munmap, result __asm__("x0") = (long)address;
	register size_t second __asm__("x1") = length;

	__asm__ volatile("svc #0" : "+r"(result) : "r"(number), "r"(second) : "memory");
#endif
	return result;
}
