# shellcheck shell=bash disable=SC2154,SC2034 # bench/run has the variables
rows+=(
	"scale.qps.memory|< 1|scale 10000 qps KiB memory|goal 16 limit KiB"
	"scale.qps.descriptors||scale 10000 qps open descriptors|scale 1000 qps open descriptors"
	"scale.sparse.setup|< 1|scale 64 sparse us setup|goal 1000 limit us"
	"scale.connections.rate|>= 1|scale 10000 connections /s rate|goal 5000 floor /s"
	"scale.threads.rate|>= 1.8|scale 2 threads M/s rate|scale 1 threads M/s rate"
	"scale.crowd.polling||scale 100 polling us message|scale 100 sleeping us message"
)

# Figures are for each object, so the ratio to a tenth of the size is 1 where growth is linear.
add_growth_rows() {
	local work=$1 size=$2 figure unit
	shift 2
	for figure; do
		unit=us
		[[ $figure == memory ]] && unit=KiB
		rows+=("scale.growth.$work.$figure|<= 1.5|scale $size $work $unit $figure|scale $((size / 10)) $work $unit $figure")
	done
}
add_growth_rows qps 10000 setup teardown memory
add_growth_rows regions 100000 setup teardown memory
add_growth_rows connections 10000 setup teardown memory
add_growth_rows sleeping 100 setup message memory

# scale SIZE WORK UNIT FIGURE: one run in a round serves all of its figures.
scale() {
	figure_from "$2.$1.$round" "$4" taskset -c "${cpus[0]},${cpus[1]}" timeout "$patience" \
		"$build/bin/anyverbs" run --private -- "$build/bench/scale" "$2" "$1"
}

# goal FIGURE limit|floor UNIT
goal() {
	value=$1
}
