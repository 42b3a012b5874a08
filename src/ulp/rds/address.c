#include "ulp/rds/address.h"

#include <errno.h>
#include <ifaddrs.h>
#include <string.h>

int anyv_rds_address_read(const void *name, size_t size, struct in6_addr *address, uint16_t *port)
{
	struct sockaddr_in6 six;
	struct sockaddr_in four;

	if (!name || size < sizeof(four))
		return -EINVAL;
	memcpy(&four, name, sizeof(four));
	*port = ntohs(four.sin_port);
	if (four.sin_family == AF_INET) {
		*address = (struct in6_addr){ .s6_addr32 = { 0, 0, htonl(UINT16_MAX),
							     four.sin_addr.s_addr } };
		return 0;
	}
	if (four.sin_family != AF_INET6)
		return -EAFNOSUPPORT;
	if (size < sizeof(six))
		return -EINVAL;
	memcpy(&six, name, sizeof(six));
	*address = six.sin6_addr;
	return 0;
}

socklen_t anyv_rds_address_write(const struct in6_addr *address, uint16_t port,
				 struct sockaddr_storage *name)
{
	struct sockaddr_in four = { AF_INET, htons(port), { address->s6_addr32[3] }, { 0 } };
	struct sockaddr_in6 six = { AF_INET6, htons(port), 0, *address, 0 };

	if (IN6_IS_ADDR_V4MAPPED(address)) {
		memcpy(name, &four, sizeof(four));
		return sizeof(four);
	}
	memcpy(name, &six, sizeof(six));
	return sizeof(six);
}

struct anyv_rds_address_text anyv_rds_address_text(const struct in6_addr *address)
{
	struct anyv_rds_address_text result;

	if (IN6_IS_ADDR_V4MAPPED(address))
		inet_ntop(AF_INET, &address->s6_addr32[3], result.text, sizeof(result.text));
	else
		inet_ntop(AF_INET6, address, result.text, sizeof(result.text));
	return result;
}

bool anyv_rds_is_wildcard(const struct in6_addr *address)
{
	return IN6_IS_ADDR_V4MAPPED(address) ? !address->s6_addr32[3]
					     : IN6_IS_ADDR_UNSPECIFIED(address);
}

bool anyv_rds_is_unicast(const struct in6_addr *address)
{
	uint32_t four = ntohl(address->s6_addr32[3]);

	if (IN6_IS_ADDR_V4MAPPED(address))
		return four && four != INADDR_BROADCAST && !IN_MULTICAST(four);
	return !IN6_IS_ADDR_UNSPECIFIED(address) && !IN6_IS_ADDR_MULTICAST(address);
}

bool anyv_rds_is_loopback(const struct in6_addr *address)
{
	return IN6_IS_ADDR_V4MAPPED(address) ? address->s6_addr[12] == IN_LOOPBACKNET
					     : IN6_IS_ADDR_LOOPBACK(address);
}

int anyv_rds_is_local(const struct in6_addr *address)
{
	struct ifaddrs *all;
	bool found = false;

	if (anyv_rds_is_loopback(address))
		return 1;
	if (getifaddrs(&all))
		return -errno;
	for (struct ifaddrs *one = all; one && !found; one = one->ifa_next) {
		struct in6_addr its;
		uint16_t port;

		found = !anyv_rds_address_read(one->ifa_addr, sizeof(struct sockaddr_in6), &its,
					       &port) &&
			anyv_rds_same(&its, address);
	}
	freeifaddrs(all);
	return found;
}
