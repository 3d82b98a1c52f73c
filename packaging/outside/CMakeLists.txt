cmake_minimum_required(VERSION 3.16)
project(outside C CXX)

find_package(fenceline 0.1 REQUIRED)
add_executable(hello hello.cc)
target_link_libraries(hello fenceline::fenceline)

add_executable(hello_static hello.c)
target_link_libraries(hello_static fenceline::static)
