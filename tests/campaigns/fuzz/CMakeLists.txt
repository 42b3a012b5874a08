set(ANYV_FUZZ_SECONDS 5 CACHE STRING "How long each fuzz target runs")

# Without libFuzzer the targets are only compiled, so that they are linted and cannot rot.
file(GLOB targets CONFIGURE_DEPENDS *.c)
if(NOT ANYV_FUZZ)
	add_library(fuzz_objects OBJECT ${targets})
	set_target_properties(fuzz_objects PROPERTIES EXCLUDE_FROM_ALL ${ANYV_SANITIZE})
	return()
endif()

math(EXPR timeout "${ANYV_FUZZ_SECONDS} + 120")
add_custom_target(fuzzers)
foreach(source ${targets})
	get_filename_component(name ${source} NAME_WE)
	set(corpus ${CMAKE_CURRENT_BINARY_DIR}/corpus/${name})
	file(MAKE_DIRECTORY ${corpus})
	# A target names what else it needs in a line "/* Links: TARGET... */".
	file(STRINGS ${source} libraries REGEX "^/\\* Links: ")
	string(REGEX MATCHALL "[a-z0-9]+_[a-z0-9_]+" libraries "${libraries}")
	add_executable(fuzz_${name} ${source})
	target_link_libraries(fuzz_${name} ${libraries} anyv_core)
	target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
	add_dependencies(fuzzers fuzz_${name})
	add_test(NAME fuzz.${name} COMMAND fuzz_${name} -max_total_time=${ANYV_FUZZ_SECONDS}
		-max_len=8192 -timeout=30 ${corpus})
	set_tests_properties(fuzz.${name} PROPERTIES LABELS fuzz TIMEOUT ${timeout})
endforeach()
