# Each fuzz_NAME.c is a libFuzzer target, which scripts/fuzz builds and runs. Other builds only
# compile them, so that they keep up with the code and are linted.
file(GLOB support CONFIGURE_DEPENDS support/*.c)
add_library(fuzz_support OBJECT ${support})
target_include_directories(fuzz_support PUBLIC ..)
target_link_libraries(fuzz_support PUBLIC kymo_cli)

file(GLOB sources CONFIGURE_DEPENDS fuzz_*.c)
foreach(source IN LISTS sources)
    get_filename_component(target ${source} NAME_WE)
    if(KYMO_SANITIZE MATCHES "fuzzer-no-link")
        add_executable(${target} ${source})
        target_link_options(${target} PRIVATE -fsanitize=fuzzer)
        foreach(file ${source} ${support})
            file(STRINGS ${file} replaced REGEX "^FUZZ_REPLACE")
            string(REGEX MATCHALL "[a-z_0-9]+" replaced "${replaced}")
            list(FILTER replaced EXCLUDE REGEX "^_$")
            list(TRANSFORM replaced PREPEND LINKER:--wrap=)
            target_link_options(${target} PRIVATE ${replaced})
        endforeach()
    else()
        add_library(${target} OBJECT ${source})
    endif()
    target_link_libraries(${target} PRIVATE fuzz_support)
endforeach()

# Only here, because a program that links libkymo announces itself to recorders.
target_link_libraries(fuzz_sdk PRIVATE kymo_sdk)
target_include_directories(fuzz_sdk PRIVATE ${PROJECT_SOURCE_DIR}/src)
