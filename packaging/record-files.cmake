# Lists what has been installed, relative to the prefix, for lib/anyverbs/uninstall.
get_filename_component(prefix "${CMAKE_INSTALL_PREFIX}/" ABSOLUTE)
set(record "$ENV{DESTDIR}${prefix}/lib/anyverbs/installed-files")
file(WRITE "${record}" "lib/anyverbs/installed-files\n")
foreach(installed IN LISTS CMAKE_INSTALL_MANIFEST_FILES)
	get_filename_component(installed "${installed}" ABSOLUTE)
	file(RELATIVE_PATH name "${prefix}" "${installed}")
	file(APPEND "${record}" "${name}\n")
endforeach()
