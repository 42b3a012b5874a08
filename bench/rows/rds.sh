# shellcheck shell=bash disable=SC2154,SC2034 # bench/run has the variables
rows+=(
	"rds.latency||qperf_test local rds_lat us|qperf_test local udp_lat us"
	"rds.bandwidth||qperf_test local rds_bw MiB/s|qperf_test local tcp_bw MiB/s"
)

# qperf_test local TEST us|MiB/s: 1 byte for latency, and messages of 64 KiB for bandwidth.
qperf_test() {
	local -A scale=([us]=1000 [MiB/s]=1048576) size=([us]=1 [MiB/s]=65536)
	local command=(qperf -lp "$port")
	[[ $2 == rds_* ]] &&
		command=("$build/bin/anyverbs" run --sockets --fabric "$scratch/near" -- "${command[@]}")
	place local
	start_server "${at_server[@]}" "${command[@]}"
	run_client "${at_client[@]}" "${command[@]}" "$address" -uu -t 1 -m "${size[$3]}" "$2" quit
	finish_server
	value=$(awk -v scale="${scale[$3]}" '$1 ~ /^(latency|bw)$/ { printf "%f", $3 / scale }' \
		"$scratch/client")
	check_value
}
