# shellcheck shell=bash disable=SC2154,SC2034 # bench/run has the variables
# Every power of two from 1 B to 8 MiB, plotted. Each row gives the greatest step that one of our
# curves takes in the time for a message: twice the bytes may take twice as long, and a cliff is more.
runner_of["sizes"]=run_sizes
rows+=(
	"sizes.send-latency|<= 2.5|send latency|"
	"sizes.send-bandwidth|<= 2.5|send stream|"
	"sizes.write-latency|<= 2.5|write latency|"
)

# Curve | latency or stream | a call that lacks its size and count | messages a second when small.
curves=(
	"send|latency|perftest copy ib_send_lat us|500000"
	"write|latency|perftest copy ib_write_lat us|200000"
	"ucx|latency|ucx local tag_lat us|500000"
	"newest-ucx|latency|newest_ucx local tag_lat us|500000"
	"libfabric|latency|libfabric shm ping-pong us|500000"
	"tcp|latency|tcp_messages local ping-pong us|50000"
	"send|stream|perftest copy ib_send_bw M/s|5000000"
	"ucx|stream|ucx local tag_bw M/s|5000000"
	"newest-ucx|stream|newest_ucx local tag_bw M/s|5000000"
	"tcp|stream|tcp_messages local stream us|200000"
)

fetch_newest_ucx() {
	[[ -x $build/bench/ucx/bin/ucx_perftest ]] && return
	command -v micromamba >/dev/null &&
		timeout 120 micromamba create -qy -p "$build/bench/ucx" --override-channels -c conda-forge ucx
}

# Its usual way to hook mmap pauses for 0.4 s at each start.
newest_ucx() {
	UCX_MEM_MMAP_HOOK_MODE=reloc PATH=$build/bench/ucx/bin:$PATH ucx "$@"
}

# libfabric PROVIDER ping-pong us SIZE ITERATIONS
libfabric() {
	local command=(fi_pingpong -p "$1" -e rdm -S "$4" -I "$5")
	place local
	start_listener "${at_server[@]}" "${command[@]}" -B "$port"
	run_client "${at_client[@]}" "${command[@]}" -P "$port" "$address"
	finish_server
	value=$(awk '$3 ~ /^=/ { print $7 }' "$scratch/client")
}

# tcp_messages local ping-pong|stream us SIZE MESSAGES: both ends spin, as the others do.
tcp_messages() {
	local command=(rstream -T s -p "$port" -S "$4" -C 1 -I "$5")
	[[ $2 == ping-pong ]] || command+=(-C $(($5 / 2)) -I 1)
	place local
	start_listener "${at_server[@]}" "${command[@]}" -b "$address"
	run_client "${at_client[@]}" "${command[@]}" -s "$address"
	finish_server
	value=$(awk '$1 == "custom" { print $NF }' "$scratch/client")
}

# sweep_size SIZE: adds lines of "kind curve size round microseconds" to $samples.
sweep_size() {
	local entry curve kind call rate count
	for entry in "${curves[@]}"; do
		IFS='|' read -r curve kind call rate <<<"$entry"
		[[ $curve != newest-ucx || $has_newest ]] || continue
		# For about 30 ms, if long messages go at 8 GB/s.
		count=$((30000000 / (1000000000 / rate + $1 / 8) + 10))
		attempt "$call $1 $count"
		[[ $value ]] || continue
		[[ $call != *M/s ]] || value=$(awk "BEGIN { print 1 / $value }")
		echo "$kind $curve $1 $round $value" >>"$samples"
	done
}

# steps KIND CURVE SIZE: for each round, the time at that size and at half of it.
steps() {
	awk -v key="$1 $2" -v size="$3" '$1 " " $2 == key {
		if ($3 == size / 2) half[$4] = $5
		if ($3 == size && $4 in half) print $5, half[$4] }' "$samples"
}

# print_worst_step NAME TARGET CURVE KIND
print_worst_step() {
	local size step worst=2 greatest=0
	for size in "${sizes[@]:1}"; do
		steps "$4" "$3" "$size" >"$scratch/$1"
		# shellcheck disable=SC2016 # awk's fields
		step=$(spread "$1" '$1 / $2')
		awk "BEGIN { exit !(${step%% *} > $greatest) }" && worst=$size greatest=${step%% *}
	done
	steps "$4" "$3" "$worst" >"$scratch/$1"
	print_figures "$1" "$2" "$3 $4" "us at $(show_size "$worst")" "half the size" \
		"us at $(show_size $((worst / 2)))"
}

show_size() {
	numfmt --to=iec-i --suffix=B "$1" | sed -E 's/(\.0)?([KM]?i?B)/ \2/'
}

ucx_version() {
	"$1" -v | grep -oPm 1 '\d+\.\d+'
}

draw_sizes() {
	local newest=
	[[ ! $has_newest ]] || newest=$(ucx_version "$build/bench/ucx/bin/ucx_info")
	# The best round: a median would jump between the placements of the cores.
	sort -k 1,2 -k 3,3n -k 5,5g "$samples" | awk '!seen[$1, $2, $3]++ { print $1, $2, $3, $5 }' \
		>"$results/sizes.best"
	(cd "$results" && gnuplot -e "ucx = '$(ucx_version ucx_info)'; newest = '$newest'" "$bench/sizes.gp")
}

run_sizes() {
	local samples=$results/sizes.samples has_newest=yes sizes=() size row name target curve
	if ! fetch_newest_ucx; then
		echo "Skipping conda-forge's UCX: micromamba is not installed, or could not fetch it." >&2
		has_newest=
	fi
	for ((size = 1; size <= 8 * MiB; size *= 2)); do
		sizes+=("$size")
	done
	: >"$samples"
	for ((round = 1; round <= rounds; round++)); do
		for size in "${sizes[@]}"; do
			sweep_size "$size"
		done
	done
	print_heading
	for row; do
		IFS='|' read -r name target curve _ <<<"$row"
		print_worst_step "$name" "$target" "${curve% *}" "${curve#* }"
	done
	if draw_sizes; then
		printf '\nThe plot is %s.\n' "$results/sizes.svg"
	else
		failures["the plot"]=1
	fi
}
