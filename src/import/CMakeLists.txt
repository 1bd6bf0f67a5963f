option(KYMO_PT "Build the Intel PT decoder of import" ON)
# libipt comes with no pkg-config file.
find_path(KYMO_IPT_HEADERS intel-pt.h DOC "The folder of libipt's header")
find_library(KYMO_IPT_LIBRARY ipt DOC "libipt")

if(NOT KYMO_PT)
    set(obstacle "KYMO_PT is off")
elseif(NOT KYMO_IPT_HEADERS OR NOT KYMO_IPT_LIBRARY)
    set(obstacle "libipt was not found")
endif()

set(uses base trace image recorder sources/sched sources/perf)
if(obstacle)
    message(STATUS "Leaving out the Intel PT decoder: ${obstacle}")
    kymo_folder(USES ${uses} PACKAGES libzstd
                EXCLUDE "/pt/(convert|decode|packets|pieces|view)\\.c$")
    target_compile_definitions(kymo_import PUBLIC KYMO_PT_OBSTACLE="${obstacle}")
    return()
endif()

kymo_folder(USES ${uses} PACKAGES libzstd EXCLUDE "/absent\\.c$")
target_include_directories(kymo_import SYSTEM PUBLIC ${KYMO_IPT_HEADERS})
target_link_libraries(kymo_import PUBLIC ${KYMO_IPT_LIBRARY})
