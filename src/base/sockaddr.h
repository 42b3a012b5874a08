/* Socket addresses of both IP families. */
#pragma once

#include <arpa/inet.h>
#include <errno.h>
#include <stdbool.h>
#include <string.h>

/* The port lies at one place in both. */
union anyv_sockaddr {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
};

static inline socklen_t anyv_sockaddr_size(int family)
{
	return family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
}

/* ::ffff:a.b.c.d for the four bytes at `address`. */
static inline struct in6_addr anyv_ipv4_mapped(const void *address)
{
	struct in6_addr mapped = { .s6_addr = { [10] = 0xff, 0xff } };

	memcpy(mapped.s6_addr + 12, address, sizeof(in_addr_t));
	return mapped;
}

/* Reads an address of either family. IPv4 is mapped. */
static inline bool anyv_ip_parse(const char *text, struct in6_addr *address)
{
	*address = anyv_ipv4_mapped(&(in_addr_t){ 0 });
	return inet_pton(AF_INET, text, &address->s6_addr32[3]) == 1 ||
	       inet_pton(AF_INET6, text, address) == 1;
}

/* An IPv4 address that is written as IPv6 becomes AF_INET. */
static inline void anyv_sockaddr_unmap(union anyv_sockaddr *address)
{
	union anyv_sockaddr plain = { .v6 = { 0 } };

	if (address->any.sa_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&address->v6.sin6_addr))
		return;
	plain.v4.sin_family = AF_INET;
	plain.v4.sin_port = address->v6.sin6_port;
	plain.v4.sin_addr.s_addr = address->v6.sin6_addr.s6_addr32[3];
	*address = plain;
}

/* Both have been unmapped. */
static inline bool anyv_sockaddr_same_host(const union anyv_sockaddr *a,
					   const union anyv_sockaddr *b)
{
	return a->any.sa_family == AF_INET ? a->v4.sin_addr.s_addr == b->v4.sin_addr.s_addr
					   : IN6_ARE_ADDR_EQUAL(&a->v6.sin6_addr, &b->v6.sin6_addr);
}

/* Takes what a program gave to a socket of `family`, and unmaps it. 0, or the kernel's -errno. */
static inline int anyv_sockaddr_import(union anyv_sockaddr *address, int family,
				       const struct sockaddr *given, socklen_t length)
{
	if (!given)
		return -EFAULT;
	if (length < anyv_sockaddr_size(family))
		return -EINVAL;
	if (given->sa_family != family)
		return -EAFNOSUPPORT;
	*address = (union anyv_sockaddr){ .v6 = { 0 } };
	memcpy(address, given, anyv_sockaddr_size(family));
	anyv_sockaddr_unmap(address);
	return 0;
}

/* As a socket of `family` shows it. An address that was never set shows as the wildcard. */
static inline union anyv_sockaddr anyv_sockaddr_export(const union anyv_sockaddr *address,
						       int family)
{
	union anyv_sockaddr shown = { .v6 = { .sin6_family = (sa_family_t)family } };

	if (address->any.sa_family == family)
		return *address;
	if (address->any.sa_family == AF_INET) {
		shown.v6.sin6_port = address->v4.sin_port;
		shown.v6.sin6_addr = anyv_ipv4_mapped(&address->v4.sin_addr);
	}
	return shown;
}
