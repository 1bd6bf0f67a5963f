# Intel PT without the hardware: pt-step finds the path that a program takes, and pt-encode makes
# packets of it.
find_library(IPT_LIBRARY ipt)
if(NOT IPT_LIBRARY OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
    return()
endif()

pkg_check_modules(libdw REQUIRED IMPORTED_TARGET GLOBAL libdw)
add_executable(pt-step step.c)
kymo_make_plain(pt-step kymo_base PkgConfig::libdw)
add_executable(pt-encode encode.c packets.c perf_data.c)
kymo_make_plain(pt-encode kymo_base ${IPT_LIBRARY})

set(calls 1)
foreach(name linked red blue)
    math(EXPR calls "${calls} + 1")
    add_library(pt-${name} SHARED library.c)
    kymo_make_plain(pt-${name})
    target_compile_options(pt-${name} PRIVATE -O2 -DNAME=${name} -DCALLS=${calls})
    set_target_properties(pt-${name} PROPERTIES
                          LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endforeach()

add_executable(pt-bare bare.c)
kymo_make_plain(pt-bare)
target_compile_options(pt-bare PRIVATE -O2 -fno-stack-protector)
target_link_options(pt-bare PRIVATE -static -nostdlib -Wl,--build-id,--entry=bare_start)

add_executable(pt-scenes scenes.c exceptions.cc)
kymo_make_plain(pt-scenes kymo_base Threads::Threads ${CMAKE_DL_LIBS})
target_link_libraries(pt-scenes PRIVATE pt-linked)
target_compile_options(pt-scenes PRIVATE -O2 -fomit-frame-pointer)
target_compile_definitions(pt-scenes PRIVATE BARE_PROGRAM="$<TARGET_FILE:pt-bare>")
target_link_options(pt-scenes PRIVATE -Wl,--build-id,-z,lazy)
add_dependencies(pt-scenes pt-red pt-blue pt-bare)
