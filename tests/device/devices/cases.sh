#!/bin/bash
# Unmodified programs on several devices. The argument names the case.
PATH=$PATH:/usr/sbin:/sbin
if [[ $1 == interfaces && ! ${ISOLATED:-} ]]; then
	ISOLATED=1 exec unshare --map-root-user --net bash "$0" "$@"
fi
# shellcheck source=tests/harness/checks.sh
source ./checks.sh
export ANYVERBS_DEVICES=2

# pings SERVER_ADDRESS CLIENT_OPTION...
pings() {
	serve rping -s -a "$1" -C 3 -V
	ANYVERBS_DEVICES=${client_devices:-2} connect rping -c -C 3 -V -v "${@:2}"
	expect client 'ping data: rdma-ping-2:'
}

# mismatch SERVER_LINK_LAYER CLIENT_LINK_LAYER
mismatch() {
	ANYVERBS_LINK_LAYER=$1 serve rping -s
	refused 255 'REJECTED, error 12' run --link-layer "$2" rping -c -a 127.0.0.1
	expect server 'give both ends one --link-layer'
	stop_server
}

rping() {
	for ANYVERBS_LINK_LAYER in roce ib; do
		export ANYVERBS_LINK_LAYER
		pings 0.0.0.0 -I 127.0.0.1 -a 127.0.0.2
		client_devices=1 pings 127.0.0.2 -a 127.0.0.2
		ANYVERBS_DEVICES=1 pings 127.0.0.2 -a 127.0.0.2
	done
	mismatch roce ib
	mismatch ib roce
}

# With the other device dead, success shows which one the address is on.
interfaces() {
	ip link add right type veth peer name left
	ip address add 192.0.2.1/24 dev left
	ip address add 198.51.100.1/24 dev right
	equal "$(anyverbs run sh -c 'cd /sys/class/infiniband; cat anyv[01]/ports/1/gid_attrs/ndevs/1')" \
		$'left\nright'
	export ANYVERBS_QUIET=1
	ANYVERBS_FAULT=event=device-fatal,device=anyv0 pings 198.51.100.1 -a 198.51.100.1
	ANYVERBS_FAULT=event=device-fatal,device=anyv1 pings 192.0.2.1 -a 192.0.2.1
}

# What each port has sent, in tens of MB.
carried() {
	anyverbs run sh -c 'cat /sys/class/infiniband/anyv[01]/ports/[12]/counters/port_xmit_data' |
		awk '{ print int($1 * 4 / 1e7) }' | xargs
}

# Sends 100 MiB.
tag_bw() {
	export UCX_TLS=rc_verbs,ud_verbs
	serve ucx_perftest -p "$port"
	connect ucx_perftest -p "$port" "$host" -t tag_bw -s 1048576 -n 100 -w 0
	reject client 'UCX +ERROR'
	reject server 'UCX +ERROR'
}

multi_rail() {
	export ANYVERBS_PORTS=2
	UCX_NET_DEVICES=anyv0:1,anyv1:2 tag_bw
	equal "$(carried)" '5 0 0 5'
	export ANYVERBS_QUIET=1 ANYVERBS_FAULT=event=port-down,device=anyv0
	tag_bw
	equal "$(carried)" '5 0 5 10'
}

rules() {
	refused 125 'no such device' run --fault event=port-down,device=anyv2 true
	refused 125 'no such port' run --fault event=port-down,device=anyv1:2 true
	refused 125 'name alone' run --fault event=device-fatal,device=anyv1:1 true
	refused 125 'device= does not go with call=' run --fault call=ibv_alloc_pd,device=anyv1 true
	refused 125 'from 1 to 4' run --ports 5 true
}

"$@"
