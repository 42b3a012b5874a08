# The short forms of the fault campaigns; `make soak` runs the long ones.
add_executable(soak connect.c endurance.c footprint.c imports.c kills.c main.c player.c shortages.c
	steps.c traffic.c trial.c)
target_link_libraries(soak behaviour_harness rdmacm)
set_target_properties(soak PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/programs)

function(soak_test campaign)
	add_test(NAME soak.${campaign}
		COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${PROJECT_BINARY_DIR} ${campaign} ${ARGN})
endfunction()

soak_test(kills --count 80)
soak_test(steps --every 400)
soak_test(shortages --every 8)
soak_test(cycles --count 400)
soak_test(traffic --seconds 1 --pace 2000)
