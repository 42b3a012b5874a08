file(GLOB sources CONFIGURE_DEPENDS *.c)
set(version_script ${CMAKE_CURRENT_SOURCE_DIR}/libibverbs.map)

add_library(anyv_verbs SHARED ${sources})
set_target_properties(anyv_verbs PROPERTIES
	OUTPUT_NAME ibverbs SOVERSION 1 LINK_DEPENDS ${version_script})
# The whole core goes in, because only librdmacm calls its anyv_cm_* functions.
target_link_libraries(anyv_verbs PRIVATE -Wl,--whole-archive anyv_core -Wl,--no-whole-archive)
# nodelete: the library thread and the fork hooks outlive a dlclose.
# Bsymbolic-functions: our own calls stay ours if the system's library is loaded too.
target_link_options(anyv_verbs PRIVATE
	LINKER:--version-script=${version_script} LINKER:-z,nodelete LINKER:-Bsymbolic-functions
	$<$<NOT:$<OR:$<BOOL:${ANYV_SANITIZE}>,$<BOOL:${ANYV_FUZZ}>>>:LINKER:-z,defs>)
