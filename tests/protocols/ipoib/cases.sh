#!/bin/bash
# anyverbs ipoib, between the namespaces `left` and `right` of an ordinary user. The first argument
# names the case.
PATH=$PATH:/usr/sbin:/sbin
if [[ $1 != --inside ]]; then
	exec unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc \
		bash "$0" --inside "$@"
fi
shift
# shellcheck source=tests/harness/checks.sh
source ./checks.sh
mount -t tmpfs tmpfs /run
declare -A number=([left]=1 [right]=2 [third]=3) process

on() {
	ip netns exec "$@"
}

# start HOST FLAG...
start() {
	[[ -e /run/netns/$1 ]] || ip netns add "$1"
	ip netns exec "$1" anyverbs ipoib --address "10.7.0.${number[$1]}/24" \
		--address "fd07::${number[$1]}/64" "${@:2}" 2>"$1.log" &
	process[$1]=$!
	eventually grep -q 'ib0 is up' "$1.log"
}

finish() {
	local side
	for side in "${!process[@]}"; do
		kill -TERM "${process[$side]}"
		wait "${process[$side]}" || fail "status $? from $side: $(<"$side.log")"
		equal "$(grep -v 'is up' "$side.log")" ''
	done
}

# counter NAME: its sum over both ends.
counter() {
	anyverbs ps --json | jq "[.processes[].meters.ipoib.$1] | add"
}

# pings ADDRESS FLAG...: from the left, with none lost.
pings() {
	# Only for a first reply does ping wait as long as it is told.
	for _ in 1 2; do
		run_client ip netns exec left ping -c 1 -W 20 "$@"
		reject client 'wrong data|DUP'
	done
}

streams() {
	start_server ip netns exec right iperf3 -s -1
	run_client ip netns exec left iperf3 -J -n 20M -c "$@"
	finish_server
	jq -e '.end.sum_received.bytes > 1e7' client
}

# carries MODE MTU FLAG...
carries() {
	start left --mode "$1" "${@:3}"
	start right --mode " ${1^^}" "${@:3}"
	equal "$(on left ip -j link | jq -c 'map([.ifname, .mtu])')" "[[\"lo\",65536],[\"ib0\",$2]]"
	pings 10.7.0.2 -M 'do' -s $(($2 - 28))
	pings fd07::2 -M 'do' -s $(($2 - 48))
	pings 10.7.0.2 -s 20001
	streams 10.7.0.2
	streams fd07::2 -R
	equal "$(counter 'sent_connected > 100 | select(.) | 1')" "$([[ $1 == connected ]] && echo 2 || echo null)"
	finish
}

# The connected end learns the datagram end's MTU.
mixed() {
	start left --mode connected
	start right
	local address
	for address in 10.7.0.2 fd07::2; do
		on left ping -c 1 -W 20 -M 'do' -s 9000 $address >client || true
		expect client 'mtu ?= ?4092'
		pings $address -s 9000
	done
	streams 10.7.0.2
	finish
}

# Two fabrics, so the frames cross a veth pair as RoCEv2.
wire() {
	local side
	ip netns add left
	ip netns add right
	ip link add wire0 netns left mtu 9000 type veth peer wire0 netns right mtu 9000
	for side in left right; do
		ip -n $side address add "198.51.100.${number[$side]}/24" dev wire0
		ip -n $side link set wire0 up
	done
	for side in left right; do
		eventually sh -c "ip -n $side link show wire0 | grep -q 'state UP'"
		start $side --mode connected --net wire0 --fabric "$scratch/$side"
	done
	pings 10.7.0.2 -s 60000
	pings fd07::2
	streams 10.7.0.2
	finish
}

# copies LISTENER SENDER, as socat names them
copies() {
	start_server ip netns exec right socat -u "$1" CREATE:copy
	run_client ip netns exec left socat -u -b 200000 OPEN:original "$2"
	finish_server
	cmp original copy
}

# packets rx|tx: how many both kernels have taken from their interfaces, or given to them.
packets() {
	ip -all netns exec ip -s -j link show ib0 | grep '^\[' | jq -s "map(.[0].stats64.$1.packets) | add"
}

# The kernels trade long packets with no checksums. Wireshark must find neither on the link.
offloads() {
	start left --pcap frames.pcap
	start right --pcap frames.pcap
	head -c 300001 /dev/urandom >original
	copies TCP4-LISTEN:5001 TCP4:10.7.0.2:5001
	copies TCP6-LISTEN:5002 'TCP6:[fd07::2]:5002'
	copies TCP4-LISTEN:5003 TCP4:10.7.0.2:5003,mss=200
	(($(packets tx) + 50 < $(counter sent_datagrams))) || fail "the kernel cut the packets itself"
	(($(packets rx) + 50 < $(counter received))) || fail "no segments were joined"
	equal "$(counter dropped)" 0
	finish
	tshark -r frames.pcap -o tcp.check_checksum:TRUE -o tcp.analyze_sequence_numbers:FALSE \
		-Y 'tcp.len > 0' -T fields -e tcp.checksum.status -e tcp.len 2>/dev/null |
		awk '$1 != 1 || $2 > 4040 { wrong++ } { bytes += $2 } END { print wrong + 0, (bytes > 9e5) }' >client
	equal "$(<client)" '0 1'
}

# hears LISTENER SENDER, as socat names them
hears() {
	: >heard
	on right socat -u "$1" OPEN:heard,append &
	eventually sh -c "echo hello | ip netns exec left socat -u - '$2'; grep -q hello heard"
}

groups() {
	start left --pcap frames.pcap
	start right --pcap frames.pcap
	hears UDP4-RECV:5001,ip-add-membership=239.1.2.3:ib0 UDP4-SENDTO:239.1.2.3:5001,so-bindtodevice=ib0
	hears 'UDP6-RECV:5002,ipv6-join-group=[ff15::1234]:ib0' 'UDP6-SENDTO:[ff15::1234]:5002'
	hears UDP4-RECV:5003 UDP4-SENDTO:10.7.0.255:5003,broadcast
	run_client ip netns exec left ping -L -c 1 -W 20 ff02::1%ib0
	pings 10.7.0.2
	pings fd07::2
	finish
	# Wireshark judges the layouts.
	tshark -r frames.pcap -V >client 2>/dev/null
	expect client 'Hardware type: InfiniBand \(32\)'
	expect client 'Target IP address: 10.7.0.2'
	expect client 'Type: Neighbor Solicitation'
	expect client 'Type: Neighbor Advertisement'
	reject client 'malformed|Checksum Status: Bad'
}

routes() {
	start left
	start right
	ip -n right -batch - <<-END
		link set lo up
		address add 10.8.0.1/32 dev lo
		address add 10.9.0.1/32 dev lo
		address add fd08::1/128 dev lo
		address add 10.7.0.99/24 dev ib0
	END
	ip -n left route add 10.8.0.0/16 via 10.7.0.2
	ip -n left route add fd08::/64 via fd07::2
	ip -n left route add 10.9.0.0/16 via inet6 fd07::2
	pings 10.8.0.1
	pings 10.9.0.1
	pings fd08::1
	pings 10.7.0.99
	finish
}

restarts() {
	start left --mode connected
	start right --mode connected
	pings 10.7.0.2
	kill -KILL "${process[right]}"
	wait "${process[right]}" || true
	on left ping -c 1 -W 0.01 10.7.0.2 >/dev/null || true
	start right --mode connected
	eventually on left ping -c 1 -W 0.1 10.7.0.2
	pings 10.7.0.2 -s 60000
}

has_paused() {
	[[ $(counter pauses) -gt 0 ]]
}

has_heard_all() {
	[[ $(on right cat /proc/net/snmp | awk '/^Udp: [0-9]/ { print $3 }') == 3000 ]]
}

# With the receiver stopped the ring fills, and the kernel's queue keeps the rest.
pauses() {
	start left --mode connected
	start right --mode connected
	pings 10.7.0.2
	kill -STOP "${process[right]}"
	head -c 3000 /dev/zero | on left socat -u -b 1 - UDP4-SENDTO:10.7.0.2:9
	eventually has_paused
	kill -CONT "${process[right]}"
	eventually has_heard_all
	equal "$(counter dropped)" 0
	finish
}

passes_a_stopped_peer() {
	local side
	for side in left right third; do
		start $side --mode connected
	done
	pings 10.7.0.2
	kill -STOP "${process[right]}"
	head -c 1000 /dev/zero | on left socat -u -b 1 - UDP4-SENDTO:10.7.0.2:9
	pings 10.7.0.3
	unset 'process[right]' # so that the left ends with a QP that never started
	finish
}

refuses() {
	refused 125 'needs an address' ipoib
	refused 125 '"10.0.0.1": expected an address and a prefix length' ipoib --address 10.0.0.1
	refused 125 'prefix length of --address is "33"' ipoib --address 10.0.0.1/33
	refused 125 "which is a group's" ipoib --address ff02::1/64
	refused 125 '--mode is "tcp": expected datagram or connected' ipoib --mode tcp
	refused 125 'expected 1 to 15 characters' ipoib --name 0123456789abcdef
	refused 125 'no such GID' ipoib --address 10.0.0.1/8 --gid 99
	refused 1 'cannot make the interface lo' ipoib --address 10.0.0.1/8 --name lo
	unshare --map-root-user anyverbs ipoib --address 10.0.0.1/8 2>client && fail 'it ran'
	expect client 'this network namespace is not yours'
}

"$@"
