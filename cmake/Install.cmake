# The header, both libraries, and the files by which CMake and pkg-config find them.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/convstep)
install(TARGETS convstep convstep_static EXPORT convstep)
install(FILES include/convstep.h TYPE INCLUDE)
install(EXPORT convstep NAMESPACE convstep:: FILE convstep-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(convstep-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/convstep-config-version.cmake DESTINATION ${package_folder})

set(private_libraries ${convstep_dependencies})
list(TRANSFORM private_libraries PREPEND -l REGEX "^[^/]")
list(TRANSFORM private_libraries REPLACE "^(/.*)/lib([^/]*)\\.so$" "-L\\1 -l\\2")
list(JOIN private_libraries " " private_libraries)
file(RELATIVE_PATH to_includes ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT convstep.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@to_includes@

Name: convstep
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lconvstep
Libs.private: @private_libraries@
]])
install(FILES ${PROJECT_BINARY_DIR}/convstep.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
