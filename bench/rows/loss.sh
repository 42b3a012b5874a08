# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # bench/run's variables
rows+=(
	"wire.loss.write-bandwidth|>= 0.5|lossy 1 ib_write_bw MiB/s|lossy 0 ib_write_bw MiB/s"
	"wire.loss.read-bandwidth||lossy 1 ib_read_bw MiB/s|lossy 0 ib_read_bw MiB/s"
	"wire.loss.write-vs-offload||lossy 1 ib_write_bw MiB/s|perftest 9000 ib_write_bw MiB/s $MiB 1000"
)

# lossy PERCENT PROGRAM MiB/s: 1 MiB messages while each end drops that share of the RoCE packets
# that reach it, at random: data, acknowledgements and resends alike.
#
# A veth would carry 15 packets as one datagram, which a filter drops whole. So it is made to carry
# them singly. That costs speed by itself, and 0 percent measures the same link with the same filter.
lossy() {
	local pid messages=400 seen=0 dropped=0 counts
	place 9000
	for pid in "${namespaces[@]}"; do
		"${enter[@]}" "$pid" ip link set wire gso_max_segs 1
		"${enter[@]}" "$pid" nft -f - <<-END
			table inet loss {
				chain input {
					type filter hook input priority 0
					udp dport 4791 counter numgen random mod 100 < $1 counter drop
				}
			}
		END
	done
	perftest 9000 "$2" "$3" "$MiB" $messages
	for pid in "${namespaces[@]}"; do
		mapfile -t counts < <("${enter[@]}" "$pid" nft list table inet loss | grep -oP 'packets \K[0-9]+')
		seen=$((seen + counts[0])) dropped=$((dropped + counts[1]))
	done
	((seen >= messages * 256 && dropped * 1000 >= seen * $1 * 8)) ||
		fail "the filter saw $seen packets and dropped $dropped: that is not $1% of single packets"
}
