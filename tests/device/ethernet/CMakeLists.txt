set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

add_executable(ethernet frames.c raw.c wire.c)
target_link_libraries(ethernet harness)

set(run $<TARGET_FILE:anyverbs> run --private --quiet --memlock unlimited)
set(root unshare --map-root-user)
set(cases $<TARGET_FILE:ethernet> --device anyv0 --no-skips)
add_test(NAME ethernet.local COMMAND ${root} ${run} -- ${cases} frames)
add_test(NAME ethernet.connectx COMMAND ${root} ${run} --adapter connectx -- ${cases} frames)
add_test(NAME ethernet.net COMMAND ${harness}/sides-apart $<TARGET_FILE:anyverbs> ${cases} frames)
add_test(NAME ethernet.wire COMMAND ${harness}/sides-apart $<TARGET_FILE:anyverbs> ${cases} wire)
add_test(NAME ethernet.tapped COMMAND env ANYVERBS_FAULT=packet=delay,rate=0.5
	${harness}/sides-apart $<TARGET_FILE:anyverbs> ${cases} wire.paced.short_queue)
add_test(NAME ethernet.unprivileged COMMAND unshare --user ${run} -- ${cases} refused.unprivileged)
add_test(NAME ethernet.ib COMMAND ${root} ${run} --link-layer ib -- ${cases} refused.lacking)
add_test(NAME ethernet.e810 COMMAND ${root} ${run} --adapter e810 -- ${cases} refused.lacking)

quick(local)
