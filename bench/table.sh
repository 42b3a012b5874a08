# shellcheck shell=bash disable=SC2154 # bench/run has the variables
# Table lines. A row's rounds are the lines of $scratch/NAME: our figure, then the reference's.

print_cells() {
	printf '| %-36s | %-26s | %-14s | %-26s | %-14s | %-22s | %-14s |\n' "$@"
}

print_heading() {
	print_cells Row Work anyverbs Beside "Its result" Ratio Target
	echo '|---|---|---|---|---|---|---|'
}

# spread NAME EXPRESSION: "median (least to most)" of an awk expression over a row's rounds.
spread() {
	awk "{ print $2 }" "$scratch/$1" | sort -g | awk '
		function show(x) { return sprintf(x >= 99.95 ? "%.0f" : "%#.3g", x) }
		{ v[NR] = $1 }
		END { print show((v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2) \
			(NR > 1 ? " (" show(v[1]) " to " show(v[NR]) ")" : "") }'
}

# print_figures NAME TARGET WORK UNIT REFERENCE ITS_UNIT: also keeps the line for bench/publish.
# shellcheck disable=SC2016 # awk's fields
print_figures() {
	local ours theirs ratio target=${2/<=/≤}
	rm -f "$results/$1.row"
	if [[ ! -s $scratch/$1 ]]; then
		print_cells "\`$1\`" "$3" FAILED "$5"
		return
	fi
	ours=$(spread "$1" '$1') theirs=$(spread "$1" '$2') ratio=$(spread "$1" '$1 / $2')
	[[ ! $2 ]] || awk "BEGIN { exit !(${ratio%% *} $2) }" || target+=", missed"
	print_cells "\`$1\`" "$3" "${ours%% *} ${4/#us/µs}" "$5" "${theirs%% *} ${6/#us/µs}" "$ratio" \
		"${target/>=/≥}" | tee "$results/$1.row"
}

# print_row NAME TARGET OUR_CALL REFERENCE_CALL
print_row() {
	local ours reference
	read -ra ours <<<"$3"
	read -ra reference <<<"$4"
	print_figures "$1" "$2" "${ours[*]:1:2}" "${ours[3]}" "${reference[*]:0:3}" "${reference[3]}"
}
