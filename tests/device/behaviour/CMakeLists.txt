# These programs link the system's libibverbs, as a user's would, so they run on any device.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

file(GLOB case_sources CONFIGURE_DEPENDS cases/*.c)
add_executable(behaviour ${case_sources})
target_link_libraries(behaviour harness)

# What only anyverbs promises.
file(GLOB product_sources CONFIGURE_DEPENDS product/*.c)
add_executable(behaviour_product ${product_sources})
target_link_libraries(behaviour_product harness)

# What anyverbs promises on every way. Unlike the last program, it leaves the allocator alone.
file(GLOB ways_sources CONFIGURE_DEPENDS ways/*.c)
add_executable(behaviour_ways ${ways_sources})
target_link_libraries(behaviour_ways harness)
add_library(behaviour_plugin MODULE plugin.c)
set_property(SOURCE ways/unmapped.c untimely.c PROPERTY COMPILE_DEFINITIONS
	PLUGIN="${CMAKE_CURRENT_BINARY_DIR}/libbehaviour_plugin.so")
add_library(behaviour_own_syscall MODULE own_syscall.c)
add_library(behaviour_libcs_syscall MODULE own_syscall.c)
target_compile_definitions(behaviour_libcs_syscall PRIVATE ONLY_LIBC)
set(plugins behaviour_plugin behaviour_own_syscall behaviour_libcs_syscall)
set_target_properties(${plugins} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(behaviour_ways ${plugins})
# Two are opened by name alone, which shows that the program's search path holds. A sanitizer's
# dlopen() would lose a RUNPATH.
target_link_options(behaviour_ways PRIVATE LINKER:-rpath,${CMAKE_CURRENT_BINARY_DIR}
	LINKER:--$<IF:$<BOOL:${ANYV_SANITIZE}>,disable,enable>-new-dtags)

# Who makes a copy on the default path. It stands in for calls of libc, so it is a program apart.
file(GLOB copies_sources CONFIGURE_DEPENDS copies/*.c)
add_executable(behaviour_copies ${copies_sources})
target_link_libraries(behaviour_copies harness ${CMAKE_DL_LIBS})
set_target_properties(behaviour_copies PROPERTIES ENABLE_EXPORTS ON)

# Calls that meet the library in the middle of another. It seems to have its own allocator.
add_library(behaviour_after_dlclose SHARED after_dlclose.c)
set_target_properties(behaviour_after_dlclose PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_executable(behaviour_untimely untimely.c)
target_link_libraries(behaviour_untimely harness behaviour_after_dlclose ${CMAKE_DL_LIBS})
set_target_properties(behaviour_untimely PROPERTIES ENABLE_EXPORTS ON)
add_dependencies(behaviour_untimely behaviour_plugin)

# The orderings that --check explores.
file(GLOB orderings_sources CONFIGURE_DEPENDS orderings/*.c)
add_executable(behaviour_orderings ${orderings_sources} cases/litmus.c)
target_link_libraries(behaviour_orderings harness)

if(NOT ANYV_SANITIZE)
	add_test(NAME behaviour.rxe COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/on-rxe $<TARGET_FILE:behaviour>)
	set_tests_properties(behaviour.rxe PROPERTIES LABELS interop TIMEOUT 600 COST 80) # starts first
endif()

if(NOT TARGET anyverbs OR NOT TARGET anyv_verbs)
	return()
endif()

function(behaviour_test name)
	add_test(NAME behaviour.${name} COMMAND ${ARGN} --device anyv0 --no-skips)
	# The whole suite spends most of its time waiting for retries to run out.
	if(NOT suite IN_LIST ARGN)
		set_tests_properties(behaviour.${name} PROPERTIES PROCESSORS 2)
	endif()
endfunction()

set(run $<TARGET_FILE:anyverbs> run --private)
set(suite $<TARGET_FILE:behaviour>)
set(ways $<TARGET_FILE:behaviour_ways>)
set(product $<TARGET_FILE:behaviour_product>)
# The sanitizer's own memory would be counted.
if(ANYV_SANITIZE)
	set(unmeasurable --except cost.idle.memory)
endif()

foreach(path copy ring mapped)
	behaviour_test(${path} ${run} --memory ${path} -- ${suite})
	behaviour_test(crowd.${path} ${run} --quiet --memory ${path} -- ${product} crowd)
	behaviour_test(cost.${path} ${run} --memory ${path} -- ${product} cost ${unmeasurable})
endforeach()
# Copies then go through /proc/self/mem.
add_executable(confined confined.c)
set_target_properties(confined PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/programs)
behaviour_test(confined $<TARGET_FILE:confined> ${run} -- ${suite})
# The sanitizer's allocator stands in for libc's, which those cases are about.
if(ANYV_SANITIZE)
	set(heap_cases --except unmapped.heap --except loaded.bound_to_libc)
	set(own_allocator_cases --except untimely.discard_by_allocator)
endif()
foreach(way usual queue withdraw call assist packets)
	set(forced ${CMAKE_COMMAND} -E env ANYVERBS_TEST_WAY=${way} ${run} --quiet)
	if(NOT way STREQUAL usual)
		behaviour_test(way.${way} ${forced} -- ${suite})
	endif()
	behaviour_test(agreement.${way} ${forced} --link-layer ib -- ${ways} --except unseen ${heap_cases})
endforeach()
# MADV_DONTNEED leaves pages that have moved as they are.
behaviour_test(agreement.mapped ${run} --quiet --link-layer ib --memory mapped -- ${ways} --except unseen
	--except unmapped.discard --except unmapped.syscall.discard ${heap_cases})
behaviour_test(unseen.library ${run} --quiet -- sh -c [[LD_PRELOAD=$LD_PRELOAD:$0 exec "$@"]]
	$<TARGET_FILE:behaviour_own_syscall> ${ways} unseen)
add_executable(behaviour_own_calls ways/unmapped.c own_munmap.c)
target_link_libraries(behaviour_own_calls harness)
behaviour_test(unseen.own_calls ${run} --quiet -- $<TARGET_FILE:behaviour_own_calls> unseen)
behaviour_test(unseen.without_preload ${run} --quiet -- env -u LD_PRELOAD ${ways} unseen)
behaviour_test(unseen.confined $<TARGET_FILE:confined> ${run} --quiet -- $<TARGET_FILE:behaviour_own_calls> unseen)
behaviour_test(thread_stack.confined $<TARGET_FILE:confined> ${run} --quiet -- ${ways} unmapped.thread_stack)
set(copies $<TARGET_FILE:behaviour_copies>)
behaviour_test(copies ${run} --quiet -- ${copies} --except held --except lost_refusal)
behaviour_test(lost_refusal ${run} --quiet --fault packet=drop,nth=1 -- ${copies} lost_refusal)
behaviour_test(cut.ring ${run} --quiet --memory ring -- ${copies} cut)
behaviour_test(cut.mapped ${run} --quiet --memory mapped -- ${copies} cut.atomic)
behaviour_test(cut.confined $<TARGET_FILE:confined> ${run} --quiet -- ${copies} cut)
behaviour_test(held ${CMAKE_COMMAND} -E env ANYVERBS_TEST_WAY=queue ${run} --quiet -- ${copies} held)
foreach(name unchecked checked strict promised)
	add_test(NAME behaviour.orderings.${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/orderings/run
		$<TARGET_FILE:anyverbs> $<TARGET_FILE:behaviour_orderings> ${name})
	set_tests_properties(behaviour.orderings.${name} PROPERTIES PROCESSORS 2)
endforeach()
set(untimely $<TARGET_FILE:behaviour_untimely>)
behaviour_test(untimely ${run} --quiet -- ${untimely} untimely ${own_allocator_cases})
behaviour_test(unseen.neighbour ${run} --quiet -- env -u LD_PRELOAD ${untimely} unseen)
if(NOT ANYV_SANITIZE)
	add_library(behaviour_own_dlsym SHARED own_dlsym.c)
	set_target_properties(behaviour_own_dlsym PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
	add_executable(behaviour_looks_up own_dlsym.c)
	target_compile_definitions(behaviour_looks_up PRIVATE PROGRAM)
	target_link_libraries(behaviour_looks_up behaviour_own_dlsym)
	add_test(NAME behaviour.own_dlsym COMMAND ${run} -- $<TARGET_FILE:behaviour_looks_up>)
endif()
behaviour_test(bounded ${run} -- ${product} bounded)
behaviour_test(daemon ${run} -- ${product} daemon)
behaviour_test(changes_root unshare --map-root-user ${run} -- ${product} confines_itself.root)
# Only root can, so these may be skipped.
add_test(NAME behaviour.changes_user COMMAND ${run} -- ${product} confines_itself.user --device anyv0)
behaviour_test(loopback ${run} --memory ring -- ${product} loopback)
behaviour_test(last_thread ${run} --memory ring -- ${product} last_thread)
behaviour_test(guest ${run} -- ${product} guest)
behaviour_test(settled ${run} --memory mapped -- ${product} settled)
behaviour_test(parting ${run} -- ${product} parting)
behaviour_test(unreachable ${run} --quiet -- ${product} unreachable)
behaviour_test(packed.roce ${run} -- ${product} packed)
behaviour_test(packed.ib ${run} --link-layer ib -- ${product} packed)
behaviour_test(ib ${run} --link-layer ib -- ${suite})
# On the wire the target process sends the acknowledgement, so SIGKILL can come before it.
behaviour_test(net ${harness}/sides-apart $<TARGET_FILE:anyverbs> ${suite}
	--except agreement.target_dies)
behaviour_test(explanations.default ${run} -- ${product} explanations.default)
behaviour_test(explanations.quiet ${run} --quiet -- ${product} explanations.quiet)
behaviour_test(explanations.verbose ${run} --verbose -- ${product} explanations.verbose)

quick("^behaviour.(copy|way.packets|agreement.usual|cost.copy|guest|explanations.*)$")
