# shellcheck shell=bash disable=SC2034,SC2154 # bench/run shares its variables
# Large reads of a cached file through a bridge, beside the same server's own TCP. The client, the
# bridge and the server share both CPUs. The `busy` rows say how much of the two they use.
# shellcheck source=scripts/bridges.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../scripts/bridges.sh"

rows+=(
	"bridge.9p.read|>= 0.7|diod_reads rdma-client read MiB/s|diod_reads direct read MiB/s"
	"bridge.9p.busy||diod_reads rdma-client busy %|diod_reads direct busy %"
	"bridge.iser.read|>= 0.7|tgtd_reads rdma-client read MiB/s|tgtd_reads direct read MiB/s"
	"bridge.iser.busy||tgtd_reads rdma-client busy %|tgtd_reads direct busy %"
	"bridge.iser.rdma-server.read|>= 0.7|tgtd_reads rdma-server read MiB/s|tgtd_reads direct read MiB/s"
)

# Prints the idle ticks and all ticks of the two CPUs.
cpu_ticks() {
	awk -v one="cpu${cpus[0]}" -v other="cpu${cpus[1]}" '$1 == one || $1 == other {
		idle += $5 + $6; for (i = 2; i <= 9; i++) all += $i } END { print idle, all }' /proc/stat
}

# read_from_daemons read|busy COMMAND...: runs the client, whose last figure in MB/s or alone on a line
# is the result, and stops the daemons.
read_from_daemons() {
	local before
	before=$(cpu_ticks)
	run_client "${at[@]}" "${@:2}"
	if [[ $1 == busy ]]; then
		value=$(echo "$before $(cpu_ticks)" | awk '{ print 100 - 100 * ($3 - $1) / ($4 - $2) }')
	else
		value=$(grep -aoP '^\d+$|\d+(?= MB/s)' "$scratch/client" | tail -n 1)
	fi
	stop_daemons
	check_value
}

# diod_reads direct|rdma-client read|busy UNIT
diod_reads() {
	local at=(taskset -c "${cpus[0]},${cpus[1]}") client=("$build/bench/read9p" tcp) tcp_port
	tcp_port=$(free_port)
	start_diod "$tcp_port"
	[[ -e $scratch/export/data ]] || head -c 128M /dev/urandom >"$scratch/export/data"
	if [[ $1 == rdma-client ]]; then
		start_bridge bridge 9p "rdma://127.0.0.1:$tcp_port" "tcp://127.0.0.1:$tcp_port"
		client=("$build/bin/anyverbs" run --fabric "$scratch/fabric" -- "${client[0]}" rdma)
	fi
	read_from_daemons "$2" "${client[@]}" "$tcp_port" "$scratch/export" data
}

# tgtd_reads direct|rdma-client|rdma-server read|busy UNIT: 256 KiB each, the most for iser://.
tgtd_reads() {
	local at=(taskset -c "${cpus[0]},${cpus[1]}") tcp_port portal client=()
	local run=("$build/bin/anyverbs" run --fabric "$scratch/fabric" --)
	tcp_port=$(free_port) portal=iscsi://127.0.0.1:$tcp_port
	[[ -e $scratch/disk1 ]] || head -c 128M /dev/urandom >"$scratch/disk1"
	if [[ $1 == rdma-server ]]; then
		start_tgtd "$tcp_port" "${run[@]}"
		add_target iser 1 128M
		portal=iscsi://127.0.0.1:$(free_port)
		start_bridge bridge iser "tcp:${portal#*:}" "rdma://127.0.0.1:$tcp_port"
	else
		start_tgtd "$tcp_port"
		add_target iscsi 1 128M
	fi
	if [[ $1 == rdma-client ]]; then
		start_bridge bridge iser "rdma://127.0.0.1:$tcp_port" "tcp://127.0.0.1:$tcp_port"
		portal=iser://127.0.0.1:$tcp_port client=("${run[@]}")
	fi
	read_from_daemons "$2" "${client[@]}" iscsi-perf -i "$iqn:client" -t 2 -m 8 -b 512 \
		"$portal/$iqn:1/1"
}
