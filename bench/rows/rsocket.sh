# shellcheck shell=bash disable=SC2034,SC2154 # the variables of bench/run and measure.sh
rows+=(
	"rsocket.latency||rstream rsocket ping-pong us 64 1 50000|rstream tcp ping-pong us 64 1 10000"
	"rsocket.bandwidth||rstream rsocket stream Gbit/s 65536 10000 1|rstream tcp stream Gbit/s 65536 10000 1"
)

# rstream rsocket|tcp LABEL us|Gbit/s SIZE COUNT ITERATIONS
rstream() {
	local -A from_end=([us]=0 [Gbit/s]=1)
	local command=(rstream -T b -p "$port" -S "$4" -C "$5" -I "$6")
	if [[ $1 == tcp ]]; then
		command+=(-T s)
	else
		command=("$build/bin/anyverbs" run --fabric "$scratch/near" -- "${command[@]}")
	fi
	place local
	start_server "${at_server[@]}" "${command[@]}" -b "$address"
	run_client "${at_client[@]}" "${command[@]}" -s "$address"
	finish_server
	value=$(awk -v back="${from_end[$3]}" '$1 == "custom" { print $(NF - back) }' "$scratch/client")
	check_value
}
