find_package(PkgConfig REQUIRED)
pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)

add_executable(convstep_tests
  kernels.c test_allocations.c test_arguments.c test_availability.c test_conv1d.c test_conv3d.c
  test_conv3d_bits.c test_cpu_items.c test_cuda_tour.c test_elements.c test_fast_math.c test_fusions.c test_large.c test_limits.c
  test_norms.c test_process.c test_staged.c test_verdict.c test_worked_examples.c)
target_include_directories(convstep_tests SYSTEM PRIVATE ${HWLOC_INCLUDE_DIR})
target_link_libraries(convstep_tests PRIVATE convstep_harness PkgConfig::CRITERION ${CMAKE_DL_LIBS})

if(CONVSTEP_CUDA) # the planners need the toolkit's headers, but no GPU
  target_sources(convstep_tests PRIVATE test_hopper_plan.c test_mma_plan.c test_prompt_plan.c test_staged_plan.c)
  target_include_directories(convstep_tests SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()

# test_allocations.c stands in for these.
foreach(name malloc calloc posix_memalign free fopen hwloc_topology_init hwloc_topology_load
             hwloc_topology_destroy hwloc_bitmap_alloc hwloc_bitmap_free hwloc_get_cpubind)
  target_link_options(convstep_tests PRIVATE LINKER:--wrap=${name})
endforeach()

if(CONVSTEP_CUDA)
  target_sources(convstep_tests PRIVATE test_cuda_device.c)
  target_include_directories(convstep_tests SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  foreach(name DeviceGetAttribute DriverGetVersion GetDevice GetDeviceCount GetDeviceProperties
               GetDeviceProperties_v2 GetDriverEntryPointByVersion InitDevice SetDevice StreamSynchronize)
    target_link_options(convstep_tests PRIVATE LINKER:--wrap=cuda${name})
  endforeach()
endif()

# These link only with clang: see fuzz/run.sh.
foreach(name contexts shapes steps)
  add_executable(fuzz_${name} EXCLUDE_FROM_ALL fuzz/${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE convstep_harness)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
