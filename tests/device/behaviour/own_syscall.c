/* A runtime's one function for all system calls, whose numbers show only at run time. */
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((visibility("default"))) long own_syscall(long number, long a, long b, long c);
__attribute__((visibility("default"))) long libcs_syscall(long number, long a, long b, long c);

long libcs_syscall(long number, long a, long b, long c)
{
	return syscall(number, a, b, c);
}

#ifndef ONLY_LIBC
long own_syscall(long number, long a, long b, long c)
{
#ifdef __x86_64__
	__asm__ volatile("syscall"
			 : "+a"(number)
			 : "D"(a), "S"(b), "d"(c)
			 : "rcx", "r11", "memory");
	return number;
#else
	register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b,
			 x2 __asm__("x2") = c;

	__asm__ volatile("svc #0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2) : "memory");
	return x0;
#endif
}
#endif
