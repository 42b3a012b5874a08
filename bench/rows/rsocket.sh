# shellcheck shell=bash disable=SC2034,SC2154 # the variables of bench/run and measure.sh
rows+=(
	"rsocket.latency||rstream rsocket ping-pong us 64 1 50000|rstream tcp ping-pong us 64 1 10000"
	"rsocket.bandwidth||rstream rsocket stream Gbit/s 65536 10000 1|rstream tcp stream Gbit/s 65536 10000 1"
)

# rstream rsocket|tcp LABEL us|Gbit/s SIZE COUNT ITERATIONS
rstream() {
	local command=(rstream -T b -S "$4" -C "$5" -I "$6")
	if [[ $1 == tcp ]]; then
		rstream_pair "$3" "${command[@]}" -T s
	else
		rstream_pair "$3" "$build/bin/anyverbs" run --fabric "$scratch/near" -- "${command[@]}"
	fi
}
