pkg_check_modules(sqlite3 QUIET sqlite3)
option(KYMO_SQLITE "Build kymo export --format sqlite" ${sqlite3_FOUND})
if(KYMO_SQLITE)
    kymo_folder(USES base trace PACKAGES libevent_extra libevent_core sqlite3)
    target_compile_definitions(kymo_analysis PUBLIC KYMO_SQLITE)
else()
    kymo_folder(USES base trace PACKAGES libevent_extra libevent_core EXCLUDE "/sqlite[a-z_]*\\.c$")
endif()

# The assembler embeds the report page's files.
file(GLOB page CONFIGURE_DEPENDS view/page/*)
set_source_files_properties(view/html.c PROPERTIES OBJECT_DEPENDS "${page}"
                            COMPILE_OPTIONS "-Wa,-I${CMAKE_CURRENT_SOURCE_DIR}/view/page")
