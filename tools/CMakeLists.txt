add_library(convstep_harness STATIC harness/cases.c harness/sample.c harness/staging.c harness/trial.c command/shapes.c)
target_include_directories(convstep_harness PUBLIC harness command ${PROJECT_SOURCE_DIR}/core ${PROJECT_SOURCE_DIR}/verdict)
target_link_libraries(convstep_harness PUBLIC convstep_static m PRIVATE OpenMP::OpenMP_C)

add_executable(convstep_command
  command/bench.c command/check.c command/demo.c command/info.c command/main.c command/meter_cpu.c
  command/options.c command/table.c)
set_target_properties(convstep_command PROPERTIES
  OUTPUT_NAME convstep RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} LINKER_LANGUAGE C)
target_link_libraries(convstep_command PRIVATE convstep_harness OpenMP::OpenMP_C)
# The baseline's peak is that of fused multiply-adds, where the processor has them.
set_source_files_properties(command/meter_cpu.c PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

if(CONVSTEP_CUDA)
  target_sources(convstep_command PRIVATE command/meter_cuda.c command/peak_cuda.cu)
  target_compile_definitions(convstep_command PRIVATE WITH_CUDA)
  target_compile_options(convstep_command PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_80,code=[sm_80,compute_80];${hopper_gpus};-diag-suppress=177>")
  target_include_directories(convstep_command PRIVATE ${PROJECT_SOURCE_DIR}/backends/cuda)
  target_include_directories(convstep_command SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
endif()

install(TARGETS convstep_command)
