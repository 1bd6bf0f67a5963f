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
    else()
        add_library(${target} OBJECT ${source})
    endif()
    target_link_libraries(${target} PRIVATE fuzz_support)
endforeach()
