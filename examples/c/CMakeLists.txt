cmake_minimum_required(VERSION 3.16)
project(graphkiln_examples C)
set(CMAKE_C_STANDARD 99)

find_package(graphkiln REQUIRED)

foreach(program classify decode)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} graphkiln::graphkiln)
endforeach()
