# Finds hwloc, OpenMP and, if wanted, CUDA. Sets convstep_dependencies to what the library links here, and
# convstep_dependency_names to the same by name, for wherever an installed copy is used.

find_package(OpenMP REQUIRED COMPONENTS C)
find_path(HWLOC_INCLUDE_DIR hwloc.h)
find_library(HWLOC_LIBRARY hwloc)
if(NOT HWLOC_INCLUDE_DIR OR NOT HWLOC_LIBRARY)
  message(FATAL_ERROR "convstep needs hwloc. On Debian or Ubuntu: sudo apt-get install libhwloc-dev. "
                      "On Fedora or RHEL: sudo dnf install hwloc-devel.")
endif()
# GCC finds its OpenMP runtime by name, which adds no run path. Clang's lies off the linker's path.
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
  set(openmp_libraries ${OpenMP_C_LIB_NAMES})
else()
  set(openmp_libraries ${OpenMP_C_LIBRARIES})
endif()
set(convstep_dependencies ${HWLOC_LIBRARY} ${openmp_libraries} m)
set(convstep_dependency_names hwloc ${OpenMP_C_LIB_NAMES} m)

if(DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER $ENV{CUDACXX} CACHE FILEPATH "")
endif()
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
string(CONCAT how_to_get_cuda
  "Install the CUDA Toolkit, 12.8 or later, from https://developer.nvidia.com/cuda-downloads, or set CUDACXX "
  "to its nvcc. For a build that runs on the CPU alone, pass -DCONVSTEP_CUDA=OFF to CMake, or put "
  "CONVSTEP_CUDA=OFF in the environment of ./dev or pip.")

if(NOT "$ENV{CONVSTEP_CUDA}" STREQUAL "")
  # Cached, because a build may run CMake again from an environment that lacks it.
  set(CONVSTEP_CUDA $ENV{CONVSTEP_CUDA} CACHE BOOL "Build the CUDA backend" FORCE)
elseif(NOT DEFINED CONVSTEP_CUDA)
  # A machine with a GPU never gets a CPU-only build unasked.
  if(CMAKE_CUDA_COMPILER OR EXISTS /dev/nvidiactl OR EXISTS /usr/lib/wsl/lib/libcuda.so.1)
    set(CONVSTEP_CUDA ON)
  else()
    set(CONVSTEP_CUDA OFF)
  endif()
endif()
message(STATUS "CONVSTEP_CUDA: ${CONVSTEP_CUDA}")

if(CONVSTEP_CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(FATAL_ERROR "convstep needs nvcc to use an NVIDIA GPU, and found none. ${how_to_get_cuda}")
  endif()
  set(CMAKE_CUDA_ARCHITECTURES OFF) # each part names its own
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_says)
  string(REGEX MATCH "release ([0-9.]+)" nvcc_says "${nvcc_says}")
  if(CMAKE_MATCH_1 VERSION_LESS 12.8)
    message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is too old: ${nvcc_says}. ${how_to_get_cuda}")
  endif()
  enable_language(CUDA)
  set(cuda_libraries ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES})
  set(CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES "")
  set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES "")
  find_library(CUDART_LIBRARY cudart_static HINTS ${cuda_libraries} REQUIRED)
  list(APPEND convstep_dependencies ${CUDART_LIBRARY} ${CMAKE_DL_LIBS} rt)
  list(APPEND convstep_dependency_names ${CMAKE_DL_LIBS} rt)
endif()
