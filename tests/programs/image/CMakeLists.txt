# One program, built in each way that changes how it is unwound or named.
function(image_calls name)
    cmake_parse_arguments(arg "" "" "SOURCES;COMPILE;LINK;LIBRARIES" ${ARGN})
    add_executable(image-${name} calls.c ${arg_SOURCES})
    kymo_make_plain(image-${name})
    target_link_libraries(image-${name} PRIVATE ${arg_LIBRARIES})
    # As one group, or CMake drops an option that a sanitizer build has already given.
    string(JOIN " " options -O2 -fomit-frame-pointer ${arg_COMPILE})
    target_compile_options(image-${name} PRIVATE "SHELL:${options}")
    target_link_options(image-${name} PRIVATE -Wl,--build-id ${arg_LINK})
endfunction()

add_library(image-leaf SHARED leaf.c)
kymo_make_plain(image-leaf)
set_target_properties(image-leaf PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})

image_calls(pie SOURCES leaf.c COMPILE -fPIE LINK -pie)
image_calls(fixed SOURCES leaf.c COMPILE -fno-PIE LINK -no-pie)
image_calls(static SOURCES leaf.c LINK -static)
image_calls(shared LIBRARIES image-leaf)
image_calls(stripped SOURCES leaf.c LINK -s)
image_calls(no-id SOURCES leaf.c LINK -Wl,--build-id=none)
image_calls(pointers SOURCES leaf.c COMPILE -fno-omit-frame-pointer)
image_calls(no-cfi SOURCES leaf.c
            COMPILE -O0 -g0 -fno-omit-frame-pointer -fno-asynchronous-unwind-tables -fno-unwind-tables)
image_calls(debug-frame SOURCES leaf.c
            COMPILE -g -fno-asynchronous-unwind-tables -fno-unwind-tables LINK -gz)
add_library(image-bare-leaf OBJECT leaf.c)
kymo_make_plain(image-bare-leaf)
target_compile_options(image-bare-leaf PRIVATE
                       "SHELL:-O2 -g0 -fomit-frame-pointer -fno-asynchronous-unwind-tables")
image_calls(bare SOURCES $<TARGET_OBJECTS:image-bare-leaf>)

foreach(linker gold lld)
    find_program(LINKER_${linker} ld.${linker})
    if(LINKER_${linker})
        image_calls(${linker} LIBRARIES image-leaf LINK -fuse-ld=${linker})
    endif()
endforeach()
