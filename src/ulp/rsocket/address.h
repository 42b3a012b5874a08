/* Programs give and get addresses of their socket's family. Inside, an IPv4 one is always AF_INET.
 */
#pragma once

#include "ulp/rsocket/wire.h"

int anyv_rs_address_import(union anyv_rs_address *address, int family, const struct sockaddr *given,
			   socklen_t length);
union anyv_rs_address anyv_rs_address_export(const union anyv_rs_address *address, int family);

/* Orders by family, port and host. */
int anyv_rs_address_compare(const union anyv_rs_address *a, const union anyv_rs_address *b);
bool anyv_rs_address_is_any(const union anyv_rs_address *address);
