cmake_minimum_required(VERSION 3.21)
project(bellwire LANGUAGES C CXX)

option(BELLWIRE_PROGRAMS "Build the example, the timer and the tests' driver" ${PROJECT_IS_TOP_LEVEL})

# Newer protobufs bring a package of their own. Debian's is found by CMake's module.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)

# Generated code must match the installed protobuf, so it is made here and never committed.
cmake_path(SET contract NORMALIZE "${PROJECT_SOURCE_DIR}/../../proto")
set(generated "${PROJECT_BINARY_DIR}/generated")
file(GLOB protos CONFIGURE_DEPENDS RELATIVE "${contract}" "${contract}/bellwire/v1/*.proto")
set(services ${protos})
list(FILTER services INCLUDE REGEX "_service\\.proto$")
list(TRANSFORM protos PREPEND "${contract}/" OUTPUT_VARIABLE proto_paths)
list(TRANSFORM protos REPLACE "(.+)\\.proto$" "${generated}/\\1.pb.cc" OUTPUT_VARIABLE messages)
list(TRANSFORM services REPLACE "(.+)\\.proto$" "${generated}/\\1.grpc.pb.cc" OUTPUT_VARIABLE stubs)
add_custom_command(
  OUTPUT ${messages} ${stubs}
  COMMAND ${CMAKE_COMMAND} -E make_directory "${generated}"
  COMMAND protobuf::protoc "-I${contract}" "--cpp_out=${generated}" ${protos}
  COMMAND protobuf::protoc "-I${contract}" "--grpc_out=${generated}"
          "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>" ${services}
  DEPENDS ${proto_paths}
  COMMENT "Generating Bellwire's messages and stubs"
  VERBATIM)

set(layer src/agents.cc src/client.cc src/connection.cc src/spaces.cc src/stream.cc src/tensor.cc)
add_library(bellwire STATIC ${messages} ${stubs} ${layer})
add_library(bellwire::bellwire ALIAS bellwire)
target_compile_features(bellwire PUBLIC cxx_std_17)
target_include_directories(bellwire PUBLIC include)
target_include_directories(bellwire SYSTEM PUBLIC "${generated}")
target_link_libraries(bellwire PUBLIC gRPC::grpc++ protobuf::libprotobuf)

# gRPC's headers are slow to parse, so files that need them are compiled together. The messages
# cannot be, as their files reuse the same static names.
set_target_properties(bellwire PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_MODE GROUP POSITION_INDEPENDENT_CODE ON)
set_source_files_properties(${stubs} PROPERTIES UNITY_GROUP stubs)
set_source_files_properties(${layer} PROPERTIES UNITY_GROUP layer)

if(BELLWIRE_PROGRAMS)
  target_compile_options(bellwire PRIVATE -Wall -Wextra)
  foreach(program example time driver)
    add_executable(bellwire_${program} programs/${program}.cc)
    target_compile_options(bellwire_${program} PRIVATE -Wall -Wextra)
    target_link_libraries(bellwire_${program} PRIVATE bellwire::bellwire)
  endforeach()
endif()
