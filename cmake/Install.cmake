# The header, both libraries, and the files by which CMake and pkg-config find them.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/convstep)

# The static library's users get no path of this machine's. The CUDA runtime must match the nvcc that compiled the
# kernels, and lies off the linker's path, so a copy of it is installed too.
set(private_libraries ${convstep_dependency_names})
list(TRANSFORM private_libraries PREPEND -l)
if(CONVSTEP_CUDA)
  file(REAL_PATH ${CUDART_LIBRARY} cudart)
  install(FILES ${cudart} DESTINATION ${CMAKE_INSTALL_LIBDIR} RENAME libconvstep_cudart.a)
  cmake_path(SET library_folder $<INSTALL_PREFIX>)
  cmake_path(APPEND library_folder ${CMAKE_INSTALL_LIBDIR}) # which may be absolute
  target_link_libraries(convstep_static INTERFACE $<INSTALL_INTERFACE:${library_folder}/libconvstep_cudart.a>)
  list(PREPEND private_libraries -lconvstep_cudart)
endif()
target_link_libraries(convstep_static INTERFACE "$<INSTALL_INTERFACE:${convstep_dependency_names}>")

install(TARGETS convstep convstep_static EXPORT convstep)
install(FILES include/convstep.h TYPE INCLUDE)
install(EXPORT convstep NAMESPACE convstep:: FILE convstep-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(convstep-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/convstep-config-version.cmake DESTINATION ${package_folder})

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
