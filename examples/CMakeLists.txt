foreach(example conv1d_serving conv1d_step conv3d_stream)
  add_executable(${example} ${example}.c)
  target_link_libraries(${example} PRIVATE convstep::convstep)
endforeach()
