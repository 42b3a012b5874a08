#!/bin/bash
# cases.sh BUILD CASE: the whole product on two machines. Runs under `two-hosts`.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
# shellcheck source=scripts/pair.sh
source "$here/../../scripts/pair.sh"
build=$(realpath "$1") scratch=${SCRATCH:?}
unset "${!ANYVERBS_@}"
export PATH=$build/bin:$PATH LC_ALL=C
: >"$scratch/server"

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

# expect_watched HOST MINIMUM
expect_watched() {
	local packets
	packets=$(ip netns exec "$1" nft list ruleset | grep -oP 'counter packets \K[0-9]+')
	((packets >= $2)) || fail "$1 counted $packets packets, not $2 or more"
}

strays() {
	ip -n left address add 198.51.100.3/24 dev wire0
	timeout 120 "${right[@]}" "$build/tests/network_strays"
}

loss() {
	local host
	for host in left right; do
		# Or the rule would see whole trains, and never drop a packet from the middle of one.
		ip -n $host link set wire0 gso_max_segs 1
		watch_roce $host 'numgen random mod 100 == 0' drop
	done
	start_server "${right[@]}" "$build/tests/network_transfer" serve 198.51.100.2 1024
	run_client "${left[@]}" "$build/tests/network_transfer" connect 198.51.100.2 1024
	finish_server
	grep -x '1024 MiB verified' "$scratch/client" || fail_with_output "the client stopped early"
	expect_watched left 500
	expect_watched right 1000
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
	# With no other transport and no other device, success means that the data went through ours.
	ANYVERBS_FABRIC=$scratch/left TMPDIR=$scratch run_client ip netns exec left \
		mpirun --allow-run-as-root --host 198.51.100.1:2,198.51.100.2:2 -n 4 --bind-to none \
		--mca plm_rsh_agent "$scratch/remote-shell" --mca rtc ^hwloc \
		--mca btl self --mca mpi_yield_when_idle 1 \
		--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any \
		-x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_NET_DEVICES=anyv0:1 \
		"$build/bin/anyverbs" run --net wire0 -- "$build/tests/programs/collectives"
	grep '^4 ranks verified' "$scratch/client" || fail_with_output "the ranks did not finish"
	! grep -E 'UCX +ERROR' "$scratch/client" || fail_with_output "UCX reported an error"
	expect_watched left 100
	expect_watched right 100
}

"$2"
