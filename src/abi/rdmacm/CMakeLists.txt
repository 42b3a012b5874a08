file(GLOB sources CONFIGURE_DEPENDS *.c)
set(version_script ${CMAKE_CURRENT_SOURCE_DIR}/librdmacm.map)

# It reaches the device and the CM only through libibverbs, so that a process has one copy of their
# state. That is why libibverbs precedes the static libraries.
add_library(anyv_rdmacm SHARED ${sources})
set_target_properties(anyv_rdmacm PROPERTIES
	OUTPUT_NAME rdmacm SOVERSION 1 LINK_DEPENDS ${version_script}
	BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
# With LTO and --as-needed, ld would still take the CM from them.
target_link_libraries(anyv_rdmacm PRIVATE
	-Wl,--push-state,--no-as-needed anyv_verbs -Wl,--pop-state anyv_rsocket)
# nodelete: the devices that it has opened outlive a dlclose.
# Bsymbolic-functions: our own calls stay ours if the system's library is loaded too.
target_link_options(anyv_rdmacm PRIVATE
	LINKER:--version-script=${version_script} LINKER:-z,nodelete LINKER:-Bsymbolic-functions)
