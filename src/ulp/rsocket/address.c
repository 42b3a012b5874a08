#include "ulp/rsocket/address.h"

#include <string.h>

int anyv_rs_address_compare(const union anyv_sockaddr *a, const union anyv_sockaddr *b)
{
	if (a->any.sa_family != b->any.sa_family)
		return a->any.sa_family - b->any.sa_family;
	if (a->v4.sin_port != b->v4.sin_port) /* at one place in both families */
		return a->v4.sin_port - b->v4.sin_port;
	if (a->any.sa_family == AF_INET)
		return memcmp(&a->v4.sin_addr, &b->v4.sin_addr, sizeof(a->v4.sin_addr));
	return memcmp(&a->v6.sin6_addr, &b->v6.sin6_addr, sizeof(a->v6.sin6_addr));
}

bool anyv_rs_address_is_any(const union anyv_sockaddr *address)
{
	if (address->any.sa_family == AF_INET)
		return address->v4.sin_addr.s_addr == htonl(INADDR_ANY);
	return IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}
