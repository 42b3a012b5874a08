#include "ulp/rsocket/address.h"

#include <errno.h>
#include <string.h>

int anyv_rs_address_import(union anyv_rs_address *address, int family, const struct sockaddr *given,
			   socklen_t length)
{
	union anyv_rs_address copy = { .v6 = { 0 } };

	if (!given)
		return -EFAULT;
	if (length < sizeof(struct sockaddr_in))
		return -EINVAL;
	if (given->sa_family != family)
		return -EAFNOSUPPORT;
	if (length < anyv_rs_address_size(given->sa_family))
		return -EINVAL;
	memcpy(&copy, given, anyv_rs_address_size(given->sa_family));
	*address = copy;
	if (family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&copy.v6.sin6_addr))
		address->v4 =
			(struct sockaddr_in){ .sin_family = AF_INET,
					      .sin_port = copy.v6.sin6_port,
					      .sin_addr = { copy.v6.sin6_addr.s6_addr32[3] } };
	return 0;
}

union anyv_rs_address anyv_rs_address_export(const union anyv_rs_address *address, int family)
{
	union anyv_rs_address shown = { .v6 = { .sin6_family = (sa_family_t)family } };

	if (address->any.sa_family == family)
		return *address;
	if (address->any.sa_family == AF_INET) {
		shown.v6.sin6_port = address->v4.sin_port;
		shown.v6.sin6_addr.s6_addr32[2] = htonl(0xffff);
		shown.v6.sin6_addr.s6_addr32[3] = address->v4.sin_addr.s_addr;
	}
	return shown;
}

int anyv_rs_address_compare(const union anyv_rs_address *a, const union anyv_rs_address *b)
{
	if (a->any.sa_family != b->any.sa_family)
		return a->any.sa_family - b->any.sa_family;
	if (a->v4.sin_port != b->v4.sin_port) /* at one place in both families */
		return a->v4.sin_port - b->v4.sin_port;
	if (a->any.sa_family == AF_INET)
		return memcmp(&a->v4.sin_addr, &b->v4.sin_addr, sizeof(a->v4.sin_addr));
	return memcmp(&a->v6.sin6_addr, &b->v6.sin6_addr, sizeof(a->v6.sin6_addr));
}

bool anyv_rs_address_is_any(const union anyv_rs_address *address)
{
	if (address->any.sa_family == AF_INET)
		return address->v4.sin_addr.s_addr == htonl(INADDR_ANY);
	return IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}
