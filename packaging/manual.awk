# Turns a command's help into roff: its usage lines, then prose and flags. A flag's text follows it
# after two spaces or on the next line; the launcher's flags have their variable in between.
function roff(text) {
	gsub(/\\/, "\\e", text)
	gsub(/-/, "\\-", text)
	while (sub(/`/, "\\fB", text))
		sub(/`/, "\\fR", text)
	return (text ~ /^[.']/ ? "\\&" : "") text
}

/^(Usage:| +) anyverbs / {
	sub(/^(Usage:)? +/, "")
	print (NR > 1 ? ".br\n" : "") "\\fB" roff($0) "\\fR"
	next
}

/^ +-/ {
	sub(/^ +/, "")
	split($0, part, /  +/)
	is_variable = part[2] ~ /^ANYVERBS_/
	print ".TP\n\\fB" roff(part[1]) "\\fR" (is_variable ? " (" part[2] ")" : "")
	if (part[2] != "" && !is_variable)
		print roff(part[2])
	in_prose = 0
	next
}

/^ / {
	sub(/^ +/, "")
	print roff($0)
	next
}

/^$/ {
	in_prose = 0
	next
}

{
	print (in_prose ? "" : ".PP\n") roff($0)
	in_prose = 1
}
