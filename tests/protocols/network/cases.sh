#!/bin/bash
# cases.sh BUILD CASE: the whole product on two machines. Runs under `two-hosts`.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
# shellcheck source=tests/harness/pair.sh
source "$here/../../harness/pair.sh"
build=$(realpath "$1") scratch=${SCRATCH:?}
unset "${!ANYVERBS_@}"
export PATH=$build/bin:$PATH LC_ALL=C
transfer=$build/tests/network_transfer gather=$build/tests/network_gather
touch "$scratch"/{server,client}

# Each host has its own fabric, so nothing passes between them but packets.
left=(ip netns exec left anyverbs run --fabric "$scratch/left" --net wire0 --)
right=(ip netns exec right anyverbs run --fabric "$scratch/right" --net wire0 --)

# watch_roce HOST MATCH [VERDICT]: counts the RoCE packets that arrive and match.
watch_roce() {
	ip netns exec "$1" nft -f - <<-END
		table inet test {
			chain input {
				type filter hook input priority 0
				udp dport 4791 $2 counter ${3-}
			}
		}
	END
}

watched() {
	ip netns exec "$1" nft list ruleset | grep -oP 'counter packets \K[0-9]+'
}

# expect_watched HOST MINIMUM
expect_watched() {
	local packets
	packets=$(watched "$1")
	((packets >= $2)) || fail "$1 counted $packets packets, not $2 or more"
}

# verified_transfer ADDRESS PORT MIB
verified_transfer() {
	start_server "${right[@]}" "$transfer" serve "$@"
	run_client "${left[@]}" "$transfer" connect "$@"
	finish_server
	grep -x "$3 MiB verified" "$scratch/client" || fail_with_output "the client stopped early"
}

strays() {
	local kind
	ip -n left address add 198.51.100.3/24 dev wire0
	ANYVERBS_VERBOSE=yes run_client "${right[@]}" "$build/tests/network_strays"
	for kind in 'malformed packet 16' 'corrupt packet 1' 'misaddressed packet 16' \
		'unauthorised packet 32'; do
		grep "dropped $kind," "$scratch/client" || fail "nothing counted a $kind"
	done
}

loss() {
	local host
	for host in left right; do
		# Or the rule would see whole superpackets, and never drop a packet from the middle of one.
		ip -n $host link set wire0 gso_max_segs 1
		watch_roce $host 'numgen random mod 100 == 0' drop
	done
	verified_transfer 198.51.100.2 7471 1024
	expect_watched left 500
	expect_watched right 1000
}

# Each side exits once it has disconnected, and two of its answers to a request for that are lost.
farewell() {
	local host is_drep='@th,64,8 0x64 @th,352,16 0x16'
	for host in left right; do
		watch_roce $host "$is_drep numgen inc mod 3 < 2" drop
	done
	verified_transfer 198.51.100.2 7471 16
	(($(watched left) + $(watched right) >= 2)) || fail "no answer was lost"
}

crash() {
	local kind
	for kind in send write exit; do
		start_server "${right[@]}" "$build/tests/network_crash" serve 198.51.100.2 7471 $kind
		run_client "${left[@]}" "$build/tests/network_crash" connect 198.51.100.2 7471 $kind
		wait "$server" || (($? == 128 + 9)) || fail_with_output "the server failed"
	done
}

ipv6() {
	watch_roce right 'meta nfproto ipv6'
	verified_transfer fd00::2 7471 48
	expect_watched right 100
}

# Three servers share an address. The first, which claimed the UDP port, dies under traffic.
casualty() {
	local port process servers=() clients=()
	local -A size=([7471]=1000000 [7472]=192 [7473]=192)
	watch_roce right ''
	for port in 7471 7472 7473; do
		"${right[@]}" "$transfer" serve 198.51.100.2 $port "${size[$port]}" &
		servers+=($!)
		wait_until_idle $!
	done
	for port in 7471 7472 7473; do
		timeout 90 "${left[@]}" "$transfer" connect 198.51.100.2 $port "${size[$port]}" &
		clients+=($!)
	done
	until (($(watched right) > 500)); do
		((SECONDS < 60)) || fail "no traffic flows"
	done
	kill -KILL "${servers[0]}"
	for process in "${clients[@]:1}" "${servers[@]:1}"; do
		wait "$process" || fail "a survivor failed"
	done
	verified_transfer 198.51.100.2 7471 24
}

# Four remote senders overrun a bottleneck, and a local one uses the same SRQ and CQ.
incast() {
	local number process senders=()
	ip -n left link set wire0 gso_max_segs 1
	watch_roce right 'meta length > 4096 limit rate over 20000/second burst 32 packets' drop
	start_server "${right[@]}" "$gather" serve 198.51.100.2 5
	timeout 90 "${right[@]}" "$gather" send 198.51.100.2 0 &
	senders+=($!)
	for number in 1 2 3 4; do
		timeout 90 "${left[@]}" "$gather" send 198.51.100.2 $number &
		senders+=($!)
	done
	for process in "${senders[@]}"; do
		wait "$process" || fail_with_output "a sender failed"
	done
	stop_server
	grep -x '5 senders verified' "$scratch/server" || fail_with_output "the server stopped early"
	expect_watched right 1
	echo "the bottleneck dropped $(watched right) packets"
}

# Each of these QPs has more to send than the port can queue.
narrow_port() {
	local command=(ib_write_bw -x 0 -F -u 14 -q 64 -t 4 -n 5 -s 65536)
	tc -n left qdisc add dev wire0 root tbf rate 200mbit burst 70k limit 100k
	start_server "${right[@]}" "${command[@]}"
	run_client "${left[@]}" "${command[@]}" 198.51.100.2
	finish_server
	tc -n left -s qdisc show dev wire0 | grep 'dropped [1-9]' || fail "the port never overflowed"
}

# A client of the fabric whose port has a larger MTU than the server's.
unlike_mtus() {
	ip -n right link set wire0 mtu 1500
	start_server "${right[@]}" rping -s -a 198.51.100.2 -C 3 -S 9000 -V
	run_client ip netns exec right anyverbs run --fabric "$scratch/right" -- \
		rping -c -a 198.51.100.2 -C 3 -S 9000 -V -v
	finish_server
	grep -q 'rdma-ping-2:' "$scratch/client" || fail_with_output "the client stopped early"
}

new_address() {
	start_server "${right[@]}" "$transfer" serve 0.0.0.0 7471 8
	ip -n right address add 198.51.100.9/24 dev wire0
	run_client "${left[@]}" "$transfer" connect 198.51.100.9 7471 8
	finish_server
}

interfaces() {
	"${left[@]}" "$build/tests/network_interfaces" real
}

interface_faults() {
	"${left[@]}" "$build/tests/network_interfaces" faked
}

# A second link between the hosts, for a second device.
add_rail() {
	ip link add wire1 netns left mtu 9000 type veth peer wire1 netns right mtu 9000
	ip -n left address add 203.0.113.1/24 dev wire1
	ip -n right address add 203.0.113.2/24 dev wire1
	ip -n left link set wire1 up
	ip -n right link set wire1 up
	until [[ $(ip -n left link show wire1) == *"state UP"* &&
		$(ip -n right link show wire1) == *"state UP"* ]]; do
		((SECONDS < 60)) || fail "the second link did not come up"
	done
	left=("${left[@]/wire0/wire0,wire1}") right=("${right[@]/wire0/wire0,wire1}")
}

# mib_received LINK
mib_received() {
	echo $(($(ip netns exec right cat "/sys/class/net/$1/statistics/rx_bytes") >> 20))
}

multi_rail() {
	local link
	add_rail
	export UCX_TLS=rc_verbs,ud_verbs UCX_NET_DEVICES=anyv0:1,anyv1:1 UCX_IB_GID_INDEX=0
	start_server "${right[@]}" ucx_perftest
	run_client "${left[@]}" ucx_perftest 198.51.100.2 -t tag_bw -s 1048576 -n 60 -w 0
	finish_server
	! grep -E 'UCX +ERROR' "$scratch"/{client,server} || fail_with_output "UCX reported an error"
	for link in wire0 wire1; do
		(($(mib_received $link) >= 20)) || fail "$link carried $(mib_received $link) of 60 MiB"
	done
}

lost_rail() {
	local client
	add_rail
	start_server "${right[@]}" "$transfer" serve 203.0.113.2 7471 128
	run_client "${left[@]}" "$transfer" connect 203.0.113.2 7471 128 &
	client=$!
	until (($(mib_received wire1) > 0)); do
		((SECONDS < 60)) || fail_with_output "no traffic flows"
	done
	ip -n left link set wire0 down
	wait $client
	finish_server
	grep -x '128 MiB verified' "$scratch/client" || fail_with_output "the client stopped early"
	run_client "${left[@]}" ibv_devinfo
	[[ $(grep -oE 'PORT_[A-Z]+' "$scratch/client" | xargs) == 'PORT_DOWN PORT_ACTIVE' ]] ||
		fail_with_output "the ports do not follow their links"
	start_server "${right[@]}" rping -s -a 203.0.113.2 -C 3 -V
	run_client "${left[@]}" rping -c -a 203.0.113.2 -C 3 -V
	finish_server
}

# A listener works without --net, and only with it has a socket.
closed() {
	local alone=(ip netns exec right anyverbs run --fabric "$scratch/alone" --)
	start_server "${alone[@]}" "$transfer" serve 198.51.100.2 7471 8
	[[ -z $(ip netns exec right ss -Hatuw) ]] || fail "a socket is open without --net"
	run_client "${alone[@]}" "$transfer" connect 198.51.100.2 7471 8
	finish_server
	start_server "${right[@]}" "$transfer" serve 198.51.100.2 7472 8
	ip netns exec right ss -Hatuwn | grep ':4791 ' || fail "no socket is open with --net"
	# The other only sends, and must not even queue what comes to it.
	port=$(ip netns exec right ss -Haun | awk '$4 !~ /:4791$/ { sub(/.*:/, "", $4); print $4 }')
	ip netns exec left bash -c "echo stray >/dev/udp/198.51.100.2/$port"
	until ip netns exec right ss -Haunm "sport = :$port" | grep '(r0,.*,d1)'; do
		((SECONDS < 60)) || fail "port $port did not drop a stray datagram"
		sleep 0.05
	done
}

mpi() {
	# Stands in for ssh. Open MPI tells machines apart by name.
	cat >"$scratch/remote-shell" <<-'END'
		#!/bin/bash
		shift
		exec ip netns exec right unshare --uts bash -c \
			"hostname right; export ANYVERBS_FABRIC=$SCRATCH/right; $*"
	END
	chmod +x "$scratch/remote-shell"
	watch_roce left ''
	watch_roce right ''
	ANYVERBS_FABRIC=$scratch/left TMPDIR=$scratch run_client ip netns exec left \
		mpirun --allow-run-as-root --host 198.51.100.1:2,198.51.100.2:2 -n 4 --bind-to none \
		--mca plm_rsh_agent "$scratch/remote-shell" --mca rtc ^hwloc \
		--mca mpi_yield_when_idle 1 -x UCX_NET_DEVICES=anyv0:1 \
		"$build/bin/anyverbs" run --net wire0 -- "$build/tests/programs/collectives"
	grep '^4 ranks verified' "$scratch/client" || fail_with_output "the ranks did not finish"
	! grep -E 'UCX +ERROR' "$scratch/client" || fail_with_output "UCX reported an error"
	expect_watched left 100
	expect_watched right 100
}

"$2"
