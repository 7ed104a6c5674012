find_package(PkgConfig REQUIRED)
pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)

add_executable(convstep_tests
  kernels.c test_arguments.c test_availability.c test_conv1d.c test_conv3d.c test_conv3d_bits.c test_elements.c
  test_fast_math.c test_large.c test_norm_silu.c test_process.c)
target_link_libraries(convstep_tests PRIVATE convstep_harness PkgConfig::CRITERION)
