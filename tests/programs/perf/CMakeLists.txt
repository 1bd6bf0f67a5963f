# Tail calls would take frames out of the stacks that the tests expect.
set(perf_options -O2 -fomit-frame-pointer -fno-optimize-sibling-calls)

function(perf_workload name)
    cmake_parse_arguments(arg "" "SDK" "SOURCES;COMPILE;LINK;LIBRARIES" ${ARGN})
    add_executable(${name} workload.c ${arg_SOURCES})
    kymo_make_plain(${name} Threads::Threads ${arg_SDK})
    target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
    string(JOIN " " options ${perf_options} ${arg_COMPILE})
    target_compile_options(${name} PRIVATE "SHELL:${options}")
    target_link_options(${name} PRIVATE -Wl,--build-id ${arg_LINK})
endfunction()

# Two libraries that differ only in the name of one function.
foreach(name spin spun)
    add_library(perf-${name} SHARED spin.c)
    kymo_make_plain(perf-${name})
    string(JOIN " " options ${perf_options} -DSPIN=${name})
    target_compile_options(perf-${name} PRIVATE "SHELL:${options}")
    set_target_properties(perf-${name} PROPERTIES
                          LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endforeach()

# Tests build it again with musl.
add_executable(perf-library-calls library_calls.c)
kymo_make_plain(perf-library-calls Threads::Threads)

perf_workload(perf-workload SOURCES spin.c COMPILE -fPIE LINK -pie LIBRARIES ${CMAKE_DL_LIBS})
perf_workload(perf-fixed SOURCES spin.c COMPILE -fno-PIE -DNO_LIBRARIES LINK -no-pie)
perf_workload(perf-static SOURCES spin.c COMPILE -DNO_LIBRARIES LINK -static)
perf_workload(perf-shared COMPILE -DNO_LIBRARIES LIBRARIES perf-spin)
perf_workload(perf-pointers SOURCES spin.c COMPILE -DNO_LIBRARIES -fno-omit-frame-pointer)
perf_workload(perf-twin SOURCES spin.c COMPILE -DNO_LIBRARIES -DSPIN=spun -fno-PIE LINK -no-pie)
perf_workload(perf-instrumented SOURCES spin.c SDK kymo::kymo COMPILE -DNO_LIBRARIES -DINSTRUMENTED)
