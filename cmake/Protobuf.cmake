include_guard(GLOBAL)
find_program(KYMO_PROTOC_C protoc-c REQUIRED)
pkg_check_modules(libprotobuf-c REQUIRED IMPORTED_TARGET GLOBAL libprotobuf-c)

# kymo_protobuf(TARGET)
#
# Compiles the .proto files of the current folder with protobuf-c, for TARGET and its users. Code
# includes "NAME.pb-c.h". The generated code is not ours to style, so it builds without warnings.
function(kymo_protobuf target)
    file(GLOB protos CONFIGURE_DEPENDS *.proto)
    set(folder ${CMAKE_CURRENT_BINARY_DIR}/generated)
    file(MAKE_DIRECTORY ${folder})
    foreach(proto IN LISTS protos)
        get_filename_component(name ${proto} NAME_WE)
        list(APPEND generated ${folder}/${name}.pb-c.c ${folder}/${name}.pb-c.h)
    endforeach()
    add_custom_command(
        OUTPUT ${generated}
        COMMAND ${KYMO_PROTOC_C} --c_out=${folder} -I${CMAKE_CURRENT_SOURCE_DIR} ${protos}
        DEPENDS ${protos}
        VERBATIM)
    add_library(${target}_protobuf STATIC ${generated})
    target_compile_options(${target}_protobuf PRIVATE -w)
    target_include_directories(${target}_protobuf SYSTEM PUBLIC ${folder})
    target_link_libraries(${target}_protobuf PUBLIC PkgConfig::libprotobuf-c)
    target_link_libraries(${target} PUBLIC ${target}_protobuf)
endfunction()
