option(KYMO_BPF "Build the BPF back end of sched, and waits" ON)
find_program(KYMO_BPF_CLANG clang DOC "The compiler of the BPF programs")
pkg_check_modules(libbpf QUIET libbpf>=1.0)

if(NOT KYMO_BPF)
    set(obstacle "KYMO_BPF is off")
elseif(NOT KYMO_BPF_CLANG)
    set(obstacle "clang was not found")
elseif(NOT libbpf_FOUND)
    set(obstacle "libbpf 1.0 was not found")
elseif(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|aarch64)$")
    set(obstacle "the programs do not know ${CMAKE_SYSTEM_PROCESSOR}")
endif()

set(uses base trace image recorder sources/sched sources/perf)
if(obstacle)
    message(STATUS "Leaving out the BPF back end of sched, and waits: ${obstacle}")
    kymo_folder(USES ${uses} EXCLUDE "/(probe|probe\\.bpf|traits|sched|feed|source)\\.c$")
    target_compile_definitions(kymo_bpf PRIVATE KYMO_BPF_OBSTACLE="${obstacle}")
    return()
endif()

kymo_folder(USES ${uses} PACKAGES libbpf EXCLUDE "(/absent|\\.bpf)\\.c$")

# The kernel's headers for this machine are in a folder that clang does not search for BPF.
set(folders ${libbpf_INCLUDE_DIRS} ${CMAKE_C_IMPLICIT_INCLUDE_DIRECTORIES})
list(TRANSFORM folders PREPEND -idirafter)
file(GLOB inputs CONFIGURE_DEPENDS kernel/* layout.h)
set(object ${CMAKE_CURRENT_BINARY_DIR}/probe.bpf.o)
add_custom_command(
    OUTPUT ${object}
    COMMAND ${KYMO_BPF_CLANG} -target bpf -mcpu=v3 -O2 -g -Wall -Wextra
            "$<$<BOOL:${KYMO_WERROR}>:-Werror>" -DKYMO_${CMAKE_SYSTEM_PROCESSOR}
            -ffile-prefix-map=${PROJECT_SOURCE_DIR}=. -fdebug-compilation-dir=.
            -I${PROJECT_SOURCE_DIR}/src ${folders}
            -c ${CMAKE_CURRENT_SOURCE_DIR}/kernel/probe.bpf.c -o ${object}
    DEPENDS ${inputs}
    COMMAND_EXPAND_LISTS VERBATIM)

# The bytes go through a C file, so that a compiler cache notices when they change.
add_custom_command(
    OUTPUT object.c
    COMMAND ${CMAKE_COMMAND} -DINPUT=${object} -DOUTPUT=object.c -DNAME=kymo_probe_object
            -P ${CMAKE_CURRENT_SOURCE_DIR}/Embed.cmake
    DEPENDS ${object} Embed.cmake
    VERBATIM)
target_sources(kymo_bpf PRIVATE object.c)
